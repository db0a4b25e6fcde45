"""The textbook models, each as a function that returns a `pm.Model`."""
