"""The loops of training, evaluation, decoding and inference, and the hooks of training."""
