"""What a later PyMC might add or change, and conjmc's interpreter against PyTensor's own."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pymc.distributions import transforms
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.logprob.abstract import _logprob
from pytensor.compile.ops import ViewOp
from pytensor.tensor import linalg
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.random import basic
from pytensor.tensor.signal import convolve1d

import conjmc
from conjmc.errors import Kind
from conjmc.forms.affine import Affine
from conjmc.forms.base import Opaque
from conjmc.graph.evaluate.batched import Batch, batch_evaluator, per_draw
from conjmc.graph.evaluate.interpreter import evaluator
from conjmc.graph.read.rules import FormReader
from conjmc.numerics import sparse
from tests.oracles import UNCOMPILED

Y = np.array([0.5, 1.9, 1.2])


def assert_falls_back(words):
    explanation = conjmc.explain()
    assert explanation.route == "mcmc"
    assert words in str(explanation)
    with pytest.raises(conjmc.NotConjugateError):
        conjmc.posterior()


class Doubling(ViewOp):
    def perform(self, node, inputs, outputs):
        outputs[0][0] = 2 * inputs[0]


class Backwards(CumOp):
    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.cumsum(inputs[0][::-1])[::-1]


class CappedExp(ps.Exp):
    output_types_preference = staticmethod(ps.upgrade_to_float)  # PyTensor 3.3 needs it

    def impl(self, x):
        return min(np.exp(x), 50.0)


class Doubled(pytensor.OpFromGraph):
    def perform(self, node, inputs, outputs):
        super().perform(node, [2 * inputs[0]], outputs)


SUBCLASSES = {
    "identity": lambda x: Doubling()(x),
    "cumsum": lambda x: Backwards(axis=0)(x),
    "scalar": lambda x: Elemwise(CappedExp())(x),
    "graph": lambda x: Doubled([inner := x.type()], [inner + 1])(x),
    "inside a graph": lambda x: pytensor.OpFromGraph([inner := x.type()], [Doubling()(inner)])(x),
}
PLACES = {
    "mean": lambda x, f: pm.Normal("y", f(x), observed=Y),
    "constant": lambda x, f: pm.Normal("y", x + f(pt.constant(Y)), observed=Y),
    "deterministic": lambda x, f: pm.Deterministic("d", f(x)),
    "potential": lambda x, f: pm.Potential("p", -f(x)),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("op", SUBCLASSES)
def test_a_subclass_that_computes_something_else(op, place):
    with pm.Model():
        PLACES[place](pm.Normal("x", shape=3), SUBCLASSES[op])
        assert_falls_back("not the op that conjmc knows")


def test_a_subclass_that_computes_the_same_is_read():
    with pm.Model():
        pm.Normal("y", pytensor.gradient.zero_grad(pm.Normal("x")), observed=Y)
        assert_allclose(conjmc.posterior()["x"].mean(), Y.sum() / 4)


def test_an_op_of_its_own_is_run_as_it_is():
    @pytensor.wrap_py([pt.dscalar], [pt.dscalar])
    def doubled(x):
        return np.asarray(2 * x)

    with pm.Model():
        pm.Normal("y", doubled(pm.Normal("x")), observed=Y)
        post = conjmc.posterior()
    assert post.route == "quadrature"
    assert_allclose(post["x"].mean(), 2 * Y.sum() / 13, rtol=1e-4)


@pytest.mark.parametrize("cls", [CumOp, ps.Exp, basic.NormalRV])
def test_a_known_op_with_a_new_prop(cls, monkeypatch):
    with pm.Model():
        pm.Normal("y", pm.Normal("x", shape=3).cumsum(), pt.exp(Y), observed=Y)
        monkeypatch.setattr(cls, "__props__", (*getattr(cls, "__props__", ()), "new"), False)
        assert_falls_back("not the op that conjmc knows")


def test_a_known_op_with_a_new_input():
    with pm.Model():
        x = pm.Normal("x", shape=3)
        total = pytensor.graph.Apply(CumOp(axis=0), [x, pt.constant(5.0)], [x.type()]).out
        pm.Normal("y", total, observed=Y)
        assert_falls_back("not the op that conjmc knows")


@pytest.mark.parametrize("signature", ["(),(),()->()", "(),(n)->()"])
def test_a_known_distribution_with_new_parameters(signature):
    op = basic.NormalRV(signature=signature)
    with pm.Model() as model:
        parameters = [pm.Normal("x"), *[pt.ones(1)] * signature.count(",")]
        model.register_rv(
            op.make_node(pt.random.shared_rng(seed=0), (3,), *parameters).out, "y", observed=Y
        )
        assert_falls_back("not the op that conjmc knows")


@pytest.fixture
def redefine():
    """Gives an op another log density, as a function of its present one, for this test."""
    before = {}

    def register(cls, change):
        old = before[cls] = _logprob.dispatch(cls)

        @_logprob.register(cls)
        def changed(op, values, rng, size, *parameters, **_):
            return change(lambda y, *rest: old(op, (y,), rng, size, *rest), *values, *parameters)

    yield register
    for cls, old in before.items():
        _logprob.register(cls, old)


REPARAMETRISED = {
    "a rate for a scale": (
        basic.GammaRV,
        lambda old, y, alpha, rate: old(y, alpha, 1 / rate),
        lambda: pm.Poisson("y", pm.Gamma("x", 2, 3), observed=[1, 4]),
    ),
    "failures for trials": (
        basic.GeometricRV,
        lambda old, y, p: old(y + 1, p),
        lambda: pm.Geometric("y", pm.Beta("x", 2, 3), observed=[0, 4]),
    ),
    "a variance that the test point would not show": (
        basic.NormalRV,
        lambda old, y, mu, variance: old(y, mu, pt.sqrt(variance)),
        lambda: pm.Normal("y", pm.Normal("x"), pm.Data("spread", 1.0), observed=Y),
    ),
    "a wider support": (
        basic.BernoulliRV,
        lambda old, y, p: pm.Binomial.logp(y, 2, p),
        lambda: pm.Normal("y", pm.Bernoulli("x", 0.4), observed=Y),
    ),
}


@pytest.mark.parametrize("name", REPARAMETRISED)
def test_a_known_distribution_with_another_meaning(name, redefine):
    cls, change, build = REPARAMETRISED[name]
    with pm.Model():
        build()
        redefine(cls, change)
        assert_falls_back("not the distribution that conjmc knows")


def test_a_density_that_holds_a_changed_op(redefine):
    redefine(basic.NormalRV, lambda old, y, mu, sigma: old(Doubling()(y), mu, sigma))
    with pm.Model():
        pm.Normal("y", pm.Normal("x"), observed=Y)
        assert_falls_back("not the op that conjmc knows")


def test_a_subclass_of_a_distribution_keeps_its_own_density():
    class Shifted(basic.NormalRV):
        pass

    _logprob.register(
        Shifted, lambda op, y, rng, size, mu, sigma, **_: pm.Normal.logp(y[0], mu + 1, sigma)
    )
    with pm.Model() as model:
        node = Shifted().make_node(pt.random.shared_rng(seed=0), (3,), pm.Normal("x"), 1.0)
        model.register_rv(node.out, "y", observed=Y)
        post = conjmc.posterior()
    assert_allclose(post["x"].stats(), [np.sum(Y - 1) / 4, 1 / 4], atol=1e-5)
    with pytest.raises(ValueError, match="`y` has a hand-written `logp`"):
        _ = post.log_evidence


@pytest.mark.parametrize(
    ("module", "words"), [("pymc.distributions.new", "knows"), ("extras", "single values")]
)
def test_a_new_distribution_may_have_atoms(module, words):
    cls = type("RectifiedRV", (SymbolicRandomVariable,), {"inline_logprob": True})
    cls.__module__, normal = module, pm.Normal.dist()
    op = cls([normal], [pt.clip(normal, 0, np.inf)], extended_signature="()->()")
    with pm.Model() as model:
        pm.Normal("y", model.register_rv(op(normal), "x"), observed=Y)
        assert_falls_back(words)


def above_one(base):
    """A transform with the name and the module of `base`."""
    methods = {
        "__module__": base.__module__,
        "forward": lambda self, x, *inputs: base.forward(self, x - 1, *inputs),
        "backward": lambda self, u, *inputs: base.backward(self, u, *inputs) + 1,
    }
    cls = type("Shifted", (base,), methods)
    cls.__module__ = base.__module__
    return cls()


@pytest.mark.parametrize("labelled", [False, True])
def test_a_new_transform_with_a_known_name(labelled):
    with pm.Model():
        if labelled:
            transform = above_one(pmd.distributions.transforms.LogTransform)
            x = pmd.Gamma("x", 2, 3, default_transform=transform).values
        else:
            x = pm.Gamma("x", 2, 3, default_transform=above_one(transforms.LogTransform))
        pm.Poisson("y", x, observed=[1, 4])
        assert_falls_back("transform")


def test_a_known_transform_with_a_new_setting():
    transform = transforms.LogTransform()
    transform.lower = 0.0
    with pm.Model():
        pm.Poisson("y", pm.Gamma("x", 2, 3, default_transform=transform), observed=[1, 4])
        post = conjmc.posterior()
    assert post.route == "quadrature"
    assert_allclose(post["x"].mean(), 7 / 5, rtol=1e-4)


SYMMETRIC = np.array([[2.0, 0.5, 0.1], [0.5, 3, 0.2], [0.1, 0.2, 1]])
SQUARE, INDEX = SYMMETRIC + np.tri(3, k=-1), np.array([0, 2, 0])
EXPRESSIONS = {
    "set among integers": lambda x: pt.zeros((3, 3), "int64")[0].set(x[0]),
    "add among integers": lambda x: pt.zeros((3, 3), "int64")[INDEX].inc(x),
    "add twice": lambda x: pt.zeros((3, 3))[INDEX].inc(x),
    "add once": lambda x: pt.zeros((3, 3))[INDEX].inc(x, ignore_duplicates=True),
    "set twice": lambda x: pt.zeros((3, 3))[INDEX].set(x),
    "sum to an integer": lambda x: x.sum(0, dtype="int64"),
    "sum of none": lambda x: x.sum(()),
    "counts": lambda x: (x > 0).sum(0) + (x > 0).cumsum(0) + (x > 0).prod(1),
    "greatest of none": lambda x: pt.exp(x[:0].max(0, initial=-np.inf)),
    "logic": lambda x: pt.any(x * 0.1, 0) & ~pt.all(x > -1, 1),
    "cumulative": lambda x: x.cumsum(-1) + x.cumprod(0) + x.cumsum().reshape((3, 3)),
    "integers": lambda x: (n := (5 * x).astype("int8")) // 2 + n % -3 + pt.exp(n) / 2,
    "rounding": lambda x: pt.round(pt.round(4 * x) / 2, "half_away_from_zero"),
    "crossed clip": lambda x: pt.clip(x, 1, -1),
    "switch on a real": lambda x: pt.switch(SYMMETRIC - 2, x, 1),
    "special": lambda x: pt.softplus(40 * x) + pt.log1mexp(-abs(x)) + pt.polygamma(1, abs(x)),
    "softmax": lambda x: pt.special.softmax(x, 0) + pt.logsumexp(x),
    "solve": lambda x: linalg.solve(SQUARE, x, b_ndim=1),
    "solve by one triangle": lambda x: linalg.solve(SQUARE, x, assume_a="sym"),
    "solve by three diagonals": lambda x: linalg.solve(SYMMETRIC, x, assume_a="tridiagonal"),
    "triangular": lambda x: linalg.solve_triangular(SQUARE, x, lower=True, trans=1),
    "unit triangular": lambda x: linalg.solve_triangular(SQUARE, x, unit_diagonal=True),
    "upper factor": lambda x: linalg.cholesky(x @ x.T, lower=False) + linalg.inv(x),
    "many vectors": lambda x: pt.matmul(SQUARE[None, None], x[:, :, None]),
    "einsum": lambda x: pt.einsum("ij,jk->ki", x, SQUARE),
    "full convolution": lambda x: convolve1d(x[0, :2], x) + convolve1d(INDEX[1:], x[1]),
    "valid convolution": lambda x: convolve1d(x[:, 1:], x, "valid") + x[0, 1:],
    "centred convolution": lambda x: convolve1d(x.ravel(), SQUARE, "same"),
    "moves": lambda x: pt.roll(pt.repeat(x, INDEX + 1, 0)[:, None, INDEX], 1, 0),
    "padding": lambda x: pt.pad(pt.tril(x), 1, mode="reflect"),
    "mixed join": lambda x: pt.concatenate([x, INDEX[None]], -2),
    "index by value": lambda x: x[x[0].argmax()],
    "branch": lambda x: pytensor.ifelse(x[0, 0] > 0, x, -x),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_the_interpreter_and_the_rules_agree_with_pytensor(name):
    """The guard runs on the interpreter, so cannot check it; it then checks the rules."""
    x, points = pt.matrix(shape=(3, 3)), np.random.default_rng(0).normal(0, 1.5, (4, 3, 3))
    result = EXPRESSIONS[name](x)
    with pytensor.config.change_flags(cxx=""):
        expected = np.stack(list(map(pytensor.function([x], result, mode=UNCOMPILED), points)))
    singly = [evaluator({x: point})([result])[0] for point in points]
    [together] = batch_evaluator({x: Batch(points)}, 4)([result])
    assert_allclose(singly, expected, rtol=1e-3 if name == "integers" else 1e-7)
    assert_allclose(per_draw(together, 4), singly)
    with pm.Model():
        mean = EXPRESSIONS[name](pm.Normal("x", shape=(3, 3)))
        pm.Normal("y", mean, observed=np.ones(expected.shape[1:]))
        assert Kind.GUARD not in {refusal.kind for refusal in conjmc.explain().refusals}


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: Backwards(axis=0)(x), "`backwards`"),
        (pt.cumprod, "a cumulative product"),
        (lambda x: x.sum(dtype="int64"), "cast to integers"),
        (lambda x: linalg.solve(SQUARE, x, assume_a="sym"), "ignores some entries"),
    ],
)
def test_a_subclass_has_no_rule_and_a_rule_says_why_it_does_not_apply(function, cause):
    x = pt.vector(shape=(3,))
    unknowns = Affine.of_rows(frozenset("x"), np.zeros(()), sparse.diagonal(np.ones(3)), (3,))
    read = FormReader({x: unknowns}, {}, lambda: np.ones((2, 1)))
    running, other = read([CumOp(axis=0)(x), function(x)])
    assert_allclose(running.rows().toarray(), np.tri(3))
    assert isinstance(other, Opaque)
    assert cause in other.through
