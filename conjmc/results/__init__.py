"""What users get back: draws as a DataTree, and the `Posterior`."""
