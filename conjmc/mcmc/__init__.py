"""What runs on the part of a model that is left."""
