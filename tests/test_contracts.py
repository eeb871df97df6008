"""What every member of an axis must satisfy. A new likelihood, penalty or design joins a list."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO
from support import assert_close

import logitax as lgx
from logitax._designs import Layout
from logitax._input import read_arguments
from logitax._input.features import as_features

pytestmark = pytest.mark.usefixtures("internals", "float64")


def stated(k=None, **objective):
    return read_arguments(
        np.ones((3, 5)), [0, 1, 0], n_classes=k, use_bias=False, **objective
    ).problem


def squared_error(z, y):
    return ((jax.nn.sigmoid(z) - y) ** 2).reshape(len(z), -1).sum(1)


def design_of(X, **layout):
    return X.design(X.frame(None, True, None).with_bias(True), None, Layout(**layout))


@pytest.mark.parametrize("k", [None, 3], ids=["binary", "softmax"])
class TestLikelihood:
    def draw(self, likelihood):
        rng = np.random.default_rng(0)
        z, dz = rng.normal(size=(2, *likelihood.shape, 12))
        y = rng.dirichlet(np.ones(3), 12).T if likelihood.shape else rng.random(12)
        y[..., :6] = y[..., :6] == y[..., :6].max(0) if likelihood.shape else y[:6].round()
        return z * np.geomspace(0.01, 10, 12), dz, y

    @pytest.mark.parametrize("loss_fn", [None, squared_error])
    def test_derivatives_equal_autodiff(self, k, loss_fn):
        loss = stated(k, loss_fn=loss_fn).likelihood
        z, dz, y = self.draw(loss)

        def total(z):
            return loss.loss(z, y).sum()

        terms, hessian = loss.terms(z, y), jax.jit(jax.hessian(total))(z).reshape(z.size, -1)
        assert_close(terms.loss.sum(), total(z), 1e-12)
        assert_close((terms.residual, loss.residual(z, y)), (jax.grad(total)(z),) * 2, 1e-12)
        assert_close(terms.variance.ravel(), abs(np.diagonal(hessian)), 1e-12)
        for curvature in terms.curvature, loss.curvature(z, y):
            assert_close(loss.curve(curvature, y, dz).ravel(), hessian @ dz.ravel(), 1e-12)
        room = loss.coupling * np.diag(terms.variance.ravel()) - hessian
        assert np.linalg.eigvalsh(room).min() > -1e-12

    def test_the_barriers_curvature_is_the_derivative_of_its_slope(self, k):
        barrier = stated(k).likelihood.replace(is_barrier=np.True_)
        z, dz, y = self.draw(barrier)
        hessian = jax.jacfwd(lambda z: barrier.terms(z, y).residual)(z).reshape(z.size, -1)
        terms = barrier.terms(z, y)
        assert_close(terms.variance.ravel(), np.diagonal(hessian), 1e-12)
        assert_close(barrier.curve(terms.curvature, y, dz).ravel(), hessian @ dz.ravel(), 1e-12)

    def test_what_the_gap_bounds_assume(self, k):
        loss = stated(k).likelihood
        z, dz, y = self.draw(loss)
        p, change = jax.jvp(lambda z: jax.nn.softmax(loss.pair_logits(z), 0), (z,), (dz,))
        assert_close(loss.residual(z, y), loss.from_pairs(p - loss.targets(y)), 1e-12)
        terms = loss.terms(z, y)
        infeasible = loss.infeasible(z, y, terms, loss.contrast(terms.curvature, y, dz))
        assert_close(infeasible, np.where(change <= -p / 2, p, 0).sum(0), 1e-12)
        assert loss.terms(z, y).variance.max() <= 1 / 4


L2, L1 = np.array([0, 0.5, 2, 0, 1.0]), np.array([0, 0, 0.3, 1, 5.0])
PENALTIES = dict(
    ridge={},
    elastic_net=dict(l1=L1),
    quadratic=dict(penalty=lgx.Quadratic(np.eye(5) + 1)),
    group_lasso=dict(l1=L1, penalty=lgx.GroupLasso(0.3, [0, 0, 1, 2, 2])),
    bounds=dict(penalty=lgx.Bounds(-2.5, 1.5)),
)


@pytest.fixture(params=PENALTIES)
def penalty(request):
    return stated(4, l2=L2, **PENALTIES[request.param]).column_penalty()[0]


class TestPenalty:
    theta = np.random.default_rng(0).normal(size=(4, 5)) * (np.arange(4) != 1)[:, None]
    moves = np.random.default_rng(1).normal(size=(200, 4, 5))
    moves *= np.geomspace(1e-4, 1, 200)[:, None, None]

    def kinked(self, penalty, theta):
        return penalty.stated_value(theta) - (penalty.smooth_gradient(theta) * theta).sum() / 2

    def test_derivatives_equal_autodiff(self, penalty):
        if penalty.proximal is None:
            assert_close(penalty.slope(self.theta), jax.grad(penalty.value)(self.theta), 1e-12)
        curved = jax.jvp(penalty.smooth_gradient, (self.theta,), (self.moves[-1],))[1]
        assert_close(penalty.curve(self.theta, self.moves[-1]), curved, 1e-12)
        change = self.kinked(penalty, self.theta + self.moves[100]) - self.kinked(
            penalty, self.theta
        )
        np.testing.assert_allclose(
            penalty.kinked_change(self.theta, self.moves[100]), change, atol=1e-12
        )

    def test_the_prox_is_optimal(self, penalty):
        descent, rate = self.moves[-1], np.linspace(0.2, 1, 5)

        def cost(move):
            return ((move - descent) ** 2 / (2 * rate)).sum() + self.kinked(
                penalty, self.theta + move
            )

        best = penalty.prox_move(self.theta, descent, rate)
        assert (jax.vmap(cost)(best + self.moves) > cost(best)).all()
        assert (
            abs(penalty.least_subgradient(self.theta + best, (best - descent) / rate)).max() < 1e-12
        )

    def test_the_location_is_the_best_shift(self, penalty):
        shifted = self.theta - penalty.location(self.theta, np.ones(4, bool), self.theta.mean(0))
        others = jax.vmap(penalty.value)(shifted + self.moves[:, :1])
        others = others if penalty.is_elastic_net else penalty.value(self.theta)  # A mere guess.
        assert (others >= penalty.value(shifted) - 1e-12).all()

    def test_rescaling_the_columns_keeps_the_value(self, penalty):
        scale = 2.0 ** np.arange(-2, 3)
        rescaled = penalty.for_columns_divided_by(scale).value(self.theta * scale)
        assert_close(rescaled, penalty.value(self.theta), 1e-12)


@pytest.mark.parametrize("classes", [(), (3,)], ids=["binary", "softmax"])
@pytest.mark.parametrize(
    ("form", "rows"),
    [(np.asarray, 50), (np.asarray, 9001), (scipy.sparse.csr_array, 50)],
    ids=["dense", "blocked", "sparse"],
)
def test_a_designs_products_are_those_of_its_matrix(form, rows, classes):
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(rows, 4)) + np.array([0, 0, 0, 50])) * (
        rng.random((rows, 4)) < [0.3, 0, 1, 1]
    )
    assert_has_the_products_of(X, form(X), classes)


def assert_has_the_products_of(X, given, classes):
    rng, (rows, d) = np.random.default_rng(1), X.shape
    theta, r = rng.normal(size=(*classes, d + 1)), rng.normal(size=(*classes, rows))

    def visit(block, r):
        sums = (
            block.weighted_sum(r),
            block.squared().weighted_sum(r),
            block.gram(r.reshape(-1, r.shape[-1])[0]),
        )
        return sums, (block.times(theta), block.squared().times(theta))

    @jax.jit
    def products(X):
        design = design_of(X)
        sums, per_row = design.scan(visit, design.arrange(jnp.asarray(r)))
        return design.frame, (*sums, *map(design.restore, per_row))

    frame, found = products(as_features(given))
    A = (np.c_[X, np.ones(rows)] - frame.center) / frame.scale
    gram = A.T * r.reshape(-1, rows)[0] @ A
    assert_close(found, (r @ A, r @ A**2, gram, theta @ A.T, theta @ A.T**2), 1e-12)
    assert_close((found[0] * theta).sum(), (found[3] * r).sum(), 1e-11)  # They are adjoint.


@pytest.mark.parametrize(
    ("levels", "classes"),
    [((3, 4), ()), ((3, 4), (3,)), ((20, 21, 22, 23, 24, 2), ()), ((1200, 3), (2,))],
    ids=["crossed", "softmax", "many_factors", "many_levels"],
)
def test_a_coded_designs_products_are_those_of_its_dummies(levels, classes):
    rng, n = np.random.default_rng(0), 14_001
    codes = {f"f{i}": rng.permutation(n) % count for i, count in enumerate(levels)}
    frame = pd.DataFrame(codes)
    frame.insert(1, "x", rng.normal(50, 1, n))
    first, *others = (np.eye(each.max() + 1)[each, 1:] for each in codes.values())
    dummies = np.column_stack([first, frame.x, *others])
    assert_has_the_products_of(dummies, lgx.Encoder.of(frame, categorical=codes)(frame), classes)


@pytest.mark.parametrize("classes", [(), (3,)])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_a_narrow_design_is_the_columns_that_it_holds(form, classes):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 60)) * (rng.random((3000, 60)) < 0.7)
    columns, wanted = np.r_[rng.permutation(60)[:50], 60], np.arange(51) != 3
    theta, r = rng.normal(size=(*classes, 51)), rng.normal(size=(*classes, 3000))

    def visit(block, r):
        return (block.weighted_sum(r), block.squared().weighted_sum(r)), block.times(theta)

    @jax.jit
    def products(X):
        design = design_of(X, narrows=True)
        narrow, held = design.narrow(jnp.asarray(columns), jnp.asarray(wanted))
        sums, logits = narrow.scan(visit, narrow.arrange(jnp.asarray(r)))
        return narrow.frame, held, (*sums, narrow.restore(logits))

    frame, held, found = products(as_features(form(X)))
    A = held * (np.c_[X, np.ones(3000)][:, columns] - frame.center) / frame.scale
    assert_close(found, (r @ A, r @ A**2, theta @ A.T), 1e-12)
    assert held[-1] and held[4:30].all()
    assert held.all() if form is np.asarray else not (held[3] or held[-2])


def test_a_sparse_column_is_centred_only_if_each_row_has_one_nonzero_entry():
    entries = {  # For each column, its rows and their values.
        "full": ([0, 1, 2], [5.0, 6, 7]),
        "full, with an explicit zero besides": ([2, 0, 1, 1], [-5.0, -6, -7, 0]),
        "of both signs": ([0, 1, 2], [5.0, -6, 7]),
        "with an explicit zero": ([0, 1, 2], [5.0, 0, 7]),
        "with a duplicate in place of a row": ([0, 2, 2], [5.0, 6, 7]),
        "with a duplicate besides": ([0, 1, 2, 2], [5.0, 6, 7, 8]),
    }
    cells = [(i, j) for j, (rows, _) in enumerate(entries.values()) for i in rows]
    values = np.concatenate([values for _, values in entries.values()])
    X = BCOO((values, np.array(cells)), shape=(3, 6))

    @jax.jit
    def columns(X):
        design = design_of(as_features(X))
        return design.frame, design.block.times(jnp.eye(7)).T

    frame, A = columns(X)
    np.testing.assert_array_equal(frame.center, [5, -5, 0, 0, 0, 5, 0])
    np.testing.assert_array_equal((A * frame.scale + frame.center)[:, :-1], X.todense())
