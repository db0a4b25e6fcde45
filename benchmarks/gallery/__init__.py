"""Forty models that people have written, chosen without regard to what conjmc does with them.

The rule: sort by path the files that have been in each of three collections, and take every k-th.

| Collection | Files | k |
| --- | --- | --- |
| pymc-devs/pymc-examples | the 111 in `case_studies`, `causal_inference`, `gaussian_processes`, \
`generalized_linear_models`, `mixture_models`, `survival_analysis` and `time_series` | 7 |
| bambinos/bambi | the 66 directly in `docs/notebooks` | 5 |
| pymc-devs/pymc-resources | the 38 of `BCM`, `BDA3` and the chapters of `Rethinking_2` | 4 |

From each comes the last model that it fits. The next file stands in for one that fits no model,
needs another package, is a renamed copy of one already taken, or was already in `tests`.

Each model is written afresh, on simulated data of its source's size, and its docstring names the
source. The notebooks of the last two collections were not read to the end: a model marked "first"
is the file's first, and one marked "recalled" was written from memory of the notebook or the book,
so may differ from it in priors, spelling and size.
"""
