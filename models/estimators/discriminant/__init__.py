"""`PLSDA`: the PLS model with full noise, where the target is a class.

On standardised columns, ``x ~ N(mu, inv(precision))`` as in `full`, and ``y`` is
``Categorical(softmax(intercept + t @ w))``, where ``t`` are the scores of ``x`` on its principal
axes. The two share no parameter, so the classes' probabilities do not need ``x`` to be Normal.
"""
