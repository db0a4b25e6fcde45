"""What every estimator here needs of scikit-learn's conventions."""

from typing import Any

import cloudpickle
import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_random_state, estimator_html_repr

from conjmc.models.estimators import display
from conjmc.results import markup


class ModelTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """A transformer that keeps its PyMC model as `model_`."""

    random_state: Any

    def _generator(self) -> np.random.Generator:
        if isinstance(self.random_state, np.random.Generator):
            return self.random_state
        if self.random_state is None:  # scikit-learn would draw from NumPy's global state
            return np.random.default_rng()
        return np.random.default_rng(check_random_state(self.random_state).randint(2**31))

    def _html_repr(self) -> str:
        """scikit-learn's diagram, and under it what the fit found."""
        found = display.as_html(self) if self.__sklearn_is_fitted__() else ""
        return markup.block(estimator_html_repr(self), found)

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, str]:
        # `repr` itself stays a constructor call, which pipelines and searches print.
        bundle = dict(super()._repr_mimebundle_(**kwargs))
        if self.__sklearn_is_fitted__():
            bundle["text/plain"] += f"\n{display.as_text(self)}"
        return bundle

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if "model_" in state:  # it holds local functions, which plain pickle refuses
            state["model_"] = cloudpickle.dumps(state["model_"])
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "model_" in state:
            state = state | {"model_": cloudpickle.loads(state["model_"])}
        super().__setstate__(state)
