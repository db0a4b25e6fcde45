"""Reads back what a figure shows."""

import numpy as np
from matplotlib.text import Text


def curve(panel, label):
    [line] = [line for line in panel.lines if line.get_label() == label]
    x, y = line.get_xydata().T
    return x[np.isfinite(y)], y[np.isfinite(y)]


def ends(collection, axis):
    return np.array(collection.get_segments())[:, :, axis].T


def words(figure):
    """The text as a reader sees it. Drawing fails if a name is taken for bad mathematics."""
    figure.draw_without_rendering()
    return [text.get_text().replace(r"\$", "$") for text in figure.findobj(Text)]
