"""The base of every estimator: the steps of a fit, and scikit-learn's conventions."""

from typing import Any, Self

import cloudpickle
import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_random_state, estimator_html_repr

from conjmc.mcmc.interrupts import all_or_nothing
from conjmc.models import pickles
from conjmc.models.estimators import display
from conjmc.numerics.parallel import one_blas_thread
from conjmc.results import markup


class ModelTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """A transformer that keeps its PyMC model as `model_`, and is fitted if it has `loadings_`."""

    random_state: Any

    @all_or_nothing()
    @one_blas_thread()
    def fit(self, X: Any, y: Any = None) -> Self:
        """Draw the parameters from their posterior, and align the loadings.

        Parameters
        ----------
        X : array_like, shape (N, D)
            None, NaN and ``pd.NA`` mark a missing cell. Dask data must be complete, and is reduced
            where it lies; `MixedPCA` and `CategoricalPCA` do not take it.
        y : array_like, shape (N,) or (N, T)
            The second view, which may have missing cells too. An estimator of one view ignores it.
        """
        self._check_parameters()
        try:
            self._fit(X, y, self._generator())
        except BaseException:
            self.__dict__.pop("loadings_", None)  # a failed refit must not pass for a fit
            raise
        return self

    def _check_parameters(self) -> None:
        raise NotImplementedError

    def _fit(self, X: Any, y: Any, rng: np.random.Generator) -> None:
        raise NotImplementedError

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

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "loadings_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if "model_" in state:  # it holds local functions, which plain pickle refuses
            state["model_"] = cloudpickle.dumps(state["model_"])
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "model_" in state:
            state = state | {"model_": cloudpickle.loads(state["model_"])}
        super().__setstate__(state)
        pickles.upgrade(self)
