"""Independent float64 truth, in NumPy and SciPy alone."""

import numpy as np
import scipy.optimize
import scipy.sparse
from scipy.special import expit, log_softmax, logsumexp, softmax


def objective(model, X, y, l2=0.0, l1=None, sample_weight=None, offset=None, penalize_bias=False):
    w = np.asarray(model.weights, float)
    b = np.asarray(0.0 if model.bias is None else model.bias, float)
    z = np.asarray(X, float) @ w.T + b + (0 if offset is None else offset)
    if z.ndim == 1:
        y = np.asarray(y, float).ravel()
        each = y * np.logaddexp(0, -z) + (1 - y) * np.logaddexp(0, z)
    else:
        each = -(_one_hot(y, z.shape[1]) * log_softmax(z, axis=1)).sum(1)
    l1 = 0.0 if l1 is None else l1
    penalty = (l2 / 2 * w**2 + l1 * np.abs(w)).sum()
    if penalize_bias:
        penalty += (l2 / 2 * b**2 + l1 * np.abs(b)).sum()
    return np.average(each, weights=sample_weight) + penalty


def optimum(X, y, l2=0.0, sample_weight=None, offset=None, penalize_bias=False, use_bias=True):
    """The binary L2 optimum, by damped Newton steps solved by the SVD. Returns a `Fit`."""
    X, y = np.asarray(X, float), np.asarray(y, float).ravel()
    n, d = X.shape
    s = np.ones(n) if sample_weight is None else np.asarray(sample_weight, float)
    s, offset = s / s.sum(), 0 if offset is None else offset
    center = np.median(X, 0) if use_bias and not penalize_bias else np.zeros(d)
    A = np.c_[X - center, np.ones((n, int(use_bias)))]
    ridge = np.r_[np.broadcast_to(l2, d), [l2 if penalize_bias else 0.0] * use_bias]

    def value(theta):
        z = A @ theta + offset
        return s @ (y * np.logaddexp(0, -z) + (1 - y) * np.logaddexp(0, z)) + ridge @ theta**2 / 2

    theta, idle = np.zeros(A.shape[1]), 0
    for _ in range(300):
        z = A @ theta + offset
        root = np.sqrt(s * expit(z) * expit(-z))
        residual = s * ((1 - y) * expit(z) - y * expit(-z))
        B = np.r_[root[:, None] * A, np.diag(ridge**0.5)]
        norms = np.linalg.norm(B, axis=0)
        norms[norms == 0] = 1
        _, sizes, Vt = np.linalg.svd(B / norms, full_matrices=False)
        sizes, Vt = sizes[sizes > 1e-11], Vt[sizes > 1e-11]
        step = -(Vt @ ((residual @ A + ridge * theta) / norms) / sizes**2) @ Vt / norms
        before = value(theta)
        while value(theta + step) > before * (1 + 1e-14):
            step /= 2
        theta = theta + step
        idle = idle + 1 if before - value(theta) < 1e-15 * before else 0
        if idle == 2:
            break
    return Fit(theta[:d], theta[d] - center @ theta[:d] if use_bias else None, value(theta))


class Fit:
    def __init__(self, weights, bias, loss=None):
        self.weights, self.bias, self.loss = weights, bias, loss


def gap(result, X, y, use_bias=True, **options):
    """How far a binary L2 fit is above the optimum, relative to it."""
    best = optimum(X, y, use_bias=use_bias, **options).loss
    return objective(result.model, X, y, **options) / best - 1


def least_objective(start, X, y, l2, l1=None, sample_weight=None):
    """The minimum for either model and the elastic net, by L-BFGS-B on the weights' two signs."""
    X, binary = np.asarray(X, float), np.ndim(start.weights) == 1
    A, s = np.c_[(X - X.mean(0)) / X.std(0), np.ones(len(X))], sample_weight / sample_weight.sum()
    ridge, lasso = np.r_[l2 / X.var(0), 0], np.r_[(l1 or 0) / X.std(0), 0]
    w = np.atleast_2d(np.asarray(start.weights, float))
    theta = np.c_[w * X.std(0), np.asarray(start.bias, float) + w @ X.mean(0)]
    targets = _one_hot(y, max(len(w), 2))

    def value_and_gradient(parts):
        plus, minus = parts.reshape(2, *theta.shape)
        z = A @ (plus - minus).T
        log_p = log_softmax(np.c_[np.zeros(len(z)), z] if binary else z, axis=1)
        slope = (s * (np.exp(log_p) - targets).T)[binary:] @ A + ridge * (plus - minus)
        penalty = (ridge / 2 * (plus - minus) ** 2 + lasso * (plus + minus)).sum()
        return penalty - s @ (targets * log_p).sum(1), np.r_[lasso + slope, lasso - slope].ravel()

    parts, options = np.r_[theta, -theta].clip(0).ravel(), dict(ftol=0, gtol=1e-13, maxcor=40)
    bounds = scipy.optimize.Bounds(0, np.inf)
    return scipy.optimize.minimize(
        value_and_gradient, parts, jac=True, bounds=bounds, options=options
    ).fun


def is_separated(X, y, is_held=None):
    """Whether some direction raises a row's margin and lowers none, by linear programming.

    It leaves a softmax's weights alone where `is_held`.
    """
    X, labels = np.asarray(X, float), _one_hot(y, max(int(y.max()) + 1, 2))
    A = np.c_[(X - X.mean(0)) / (X.std(0) + 1e-300), np.ones(len(X))]
    rows, rivals = np.nonzero(labels == 0)
    signs = (labels[rows] - np.eye(labels.shape[1])[rivals])[:, is_held is None :]
    A = (signs[:, :, None] * A[rows, None]).reshape(len(rows), -1)
    A = A if is_held is None else A[:, ~np.pad(is_held, ((0, 0), (0, 1))).ravel()]
    solution = scipy.optimize.linprog(-A.sum(0), -A, np.zeros(len(A)), bounds=(-1, 1))
    return (A @ solution.x).max() > 1e-5


def kkt_violation(model, X, y, l1, l2=0.0, sample_weight=None, offset=0):
    """The largest breach of the elastic net's optimality conditions, for weights and for bias."""
    X = X.toarray() if scipy.sparse.issparse(X) else X
    X, w = np.asarray(X, float), np.asarray(model.weights, float)
    z = X @ w.T + np.asarray(model.bias, float) + offset
    residual = expit(z) - y if z.ndim == 1 else softmax(z, axis=1) - _one_hot(y, z.shape[1])
    s = np.ones(len(X)) if sample_weight is None else sample_weight
    residual = residual.T * (s / s.sum())
    slope = residual @ X + l2 * w
    breach = np.where(w == 0, np.maximum(np.abs(slope) - l1, 0), np.abs(slope + l1 * np.sign(w)))
    return breach.max(), np.abs(residual.sum(-1)).max()


def _one_hot(y, k):
    return np.eye(k)[np.asarray(y, int)] if np.ndim(y) == 1 else y


def minimise(X, y, penalty, k=None, lower=-np.inf, upper=np.inf):
    """The optimum under bounds and a smooth `penalty(w) -> (value, gradient)`, by L-BFGS-B."""
    X = np.asarray(X, float)
    A, shape = np.c_[(X - X.mean(0)) / X.std(0), np.ones(len(X))], (k or 1, X.shape[1] + 1)
    targets, scale = _one_hot(y, k or 2), np.r_[X.std(0), 1]

    def value_and_gradient(theta):
        z = A @ theta.reshape(shape).T
        log_p = log_softmax(z if k else np.c_[0 * z, z], axis=1)
        value, slope = penalty((theta.reshape(shape) / scale)[:, :-1])
        gradient = (np.exp(log_p) - targets).T[-shape[0] :] @ A / len(A)
        gradient[:, :-1] += slope / X.std(0)
        return value - (targets * log_p).sum(1).mean(), gradient.ravel()

    def limits(bound, of_bias):
        weights = np.broadcast_to(bound * X.std(0), (shape[0], X.shape[1]))
        return np.c_[weights, np.full(shape[0], of_bias)].ravel()

    bounds = scipy.optimize.Bounds(limits(lower, -np.inf), limits(upper, np.inf))
    options = dict(ftol=0, gtol=1e-12, maxcor=60, maxiter=50_000, maxfun=100_000)
    start = np.full(np.prod(shape), 1e-3)
    best = scipy.optimize.minimize(
        value_and_gradient, start, jac=True, bounds=bounds, options=options
    )
    theta = best.x.reshape(shape) / scale
    weights, bias = theta[:, :-1], theta[:, -1] - theta[:, :-1] @ X.mean(0)
    return Fit(weights, bias, best.fun) if k else Fit(weights[0], bias[0], best.fun)


def firth(X, y):
    """Fisher scoring on Firth's adjusted score, with halved steps."""
    X = np.asarray(X, float)
    A, theta = np.c_[(X - X.mean(0)) / X.std(0), np.ones(len(X))], np.zeros(X.shape[1] + 1)
    for _ in range(5000):
        p = expit(A @ theta)
        inverse = np.linalg.inv(A.T * (p * (1 - p)) @ A)
        leverage = p * (1 - p) * ((A @ inverse) * A).sum(1)
        step = inverse @ A.T @ (y - p + leverage * (0.5 - p))
        theta += step / 2 / max(1, np.abs(step).max())
        if np.abs(step).max() < 1e-10:
            weights = theta[:-1] / X.std(0)
            return Fit(weights, theta[-1] - weights @ X.mean(0))
    raise AssertionError("The reference did not converge.")


def laplace(X, y, precision, mean=0.0, weight=1.0):
    """The mode, the Hessian there and the log evidence, under a Gaussian on the weights and bias.

    A softmax has one-hot `y`. A flat shift of its classes is left out of the determinant.
    """
    A, y = np.c_[np.asarray(X, float), np.ones(len(X))], np.asarray(y, float).reshape(len(X), -1)
    k, p, weight = y.shape[1], A.shape[1], np.broadcast_to(weight, len(X))
    precision = np.diag(precision) if np.ndim(precision) == 1 else np.asarray(precision, float)
    precision = np.kron(np.eye(k * p // len(precision)), precision)
    theta = center = np.broadcast_to(mean, (k, p)).ravel() * 1.0
    is_free = np.diag(precision) == 0
    shifts = np.kron(np.ones((k, k)) / k, np.diag(is_free[:p])) * (k > 1)

    def at(theta):
        z = A @ theta.reshape(k, p).T
        total = logsumexp(z, axis=1) if k > 1 else np.logaddexp(0, z[:, 0])
        value = (
            weight @ (total - (y * z).sum(1)) + (theta - center) @ precision @ (theta - center) / 2
        )
        return value, np.exp(z - total[:, None])

    for _ in range(60):
        value, q = at(theta)
        rows = weight[:, None, None] * q[:, :, None] * (np.eye(k) - q[:, None])
        hessian = np.block([[A.T * rows[:, a, b] @ A for b in range(k)] for a in range(k)])
        hessian += precision
        slope = ((q - y).T * weight @ A).ravel() + precision @ (theta - center)
        unit = np.diag(hessian + shifts) ** -0.5
        step = -unit * np.linalg.solve((hessian + shifts) * unit * unit[:, None], unit * slope)
        if -step @ slope < 1e-16:
            break
        theta = theta + step / (1 + np.sqrt(-step @ slope) * (at(theta + step)[0] > value + 1e-9))
    logs = (
        np.linalg.slogdet(precision[~is_free][:, ~is_free])[1]
        - np.linalg.slogdet(hessian + shifts)[1]
    )
    evidence = logs / 2 + (is_free.sum() - np.trace(shifts)) / 2 * np.log(2 * np.pi) - value
    return theta.reshape(k, p).squeeze(0) if k == 1 else theta.reshape(k, p), hessian, evidence
