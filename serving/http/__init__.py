"""What all routes share: guards, the choice of a model, delivery and accounting."""
