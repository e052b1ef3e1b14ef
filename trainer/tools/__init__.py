"""The modes that check, plan, search or export."""
