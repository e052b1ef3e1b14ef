"""A model with its learner, and the steps that train and score it."""
