"""Random mixtures and latent classes, with an oracle that sums over every labelling."""
