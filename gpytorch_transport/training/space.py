"""Coordinates for a model's learned parameters that are invariant to the scales of the data and the warp.

Each coordinate is standard normal under its default prior. Amplitudes, noise and means are relative to the
mean and standard deviation of the warped targets, so they change with the warp. That removes the strong
correlation between them and the parameters of the warp.

Points have shape ``point_count x element_count x size``. ``element_count`` is the number of independent batch
elements: the batch size if the model is a batch of models that share no parameter, and otherwise 1. Points
are float64 tensors on the CPU, where SciPy's optimizers run, whatever the device of the model.
"""

from collections.abc import Callable

import gpytorch
import torch
from torch import Tensor, nn
from torch.distributions import Uniform
from torch.distributions.constraints import Constraint

from .._core.default_prior import DefaultPrior
from ..models import TransportModel
from ..models.parameter_references import ParameterReferences
from ..solvers.exact.dispatch import check_memory
from ..solvers.prior import get_context
from ..transports.warps.warp import compute_constant_target_scale
from .blocks import UNKNOWN_PRIOR, LatentStatistics, ParameterBlock
from .default_priors import find_default_priors

# The latent statistics of an approximate model are computed from about this many rows.
_STATISTICS_ROW_COUNT = 4096


class ParameterSpace:
    """The coordinates of the learned parameters of a model in train mode.

    Args:
        model: A model with training data.
        with_weights: Whether network weights and inducing points get coordinates too.

    Attributes:
        model: The model.
        targets: Its training targets, with extreme outliers clipped.
        event_shape: The row count, followed by any task count.
        batch_shape: The broadcast batch shape of the model and the targets.
        has_constant_targets: Whether all targets are equal. Their likelihood then has no maximum, and the
            warp gets no coordinates because they carry no information about it.
        element_count: The number of independent batch elements.
        size: The number of coordinates of each independent batch element.
        blocks: One block for each parameter, in the order of the coordinates.
        references: The references to those parameters in the model.
        is_weight: A mask of the coordinates of network weights and inducing points.
        is_in_warp: A mask of the coordinates of the warp.
    """

    @torch.no_grad()
    def __init__(self, model: TransportModel, with_weights: bool = True) -> None:
        self.model = model
        self.targets = model.clipped_targets.detach()
        prior = model(*model.train_inputs)
        self.event_shape = prior.event_shape
        event_dim_count = len(self.event_shape)
        self._is_cubic = model.is_cubic_on(self.event_shape[0])
        if self._is_cubic and get_context(prior).series_labels is None:
            check_memory(prior.lazy_covariance_matrix)
        self.batch_shape = torch.broadcast_shapes(
            model.likelihood(prior).batch_shape, self.targets.shape[:-event_dim_count]
        )
        self.has_constant_targets = bool((self.targets == self.targets.flatten()[0]).all())

        warp = model.likelihood.warp
        warp_ids = set() if warp is None else {id(parameter) for parameter in warp.parameters()}
        excluded_ids = warp_ids if self.has_constant_targets else set()
        parameters = {
            name: parameter
            for name, parameter in model.named_parameters()
            if parameter.requires_grad and id(parameter) not in excluded_ids
        }
        is_independent = all(self._has_full_batch_shape(name, value) for name, value in parameters.items())
        self.element_count = self.batch_shape.numel() if is_independent else 1
        target_magnitudes = self.group_by_element(self.targets.abs().double(), event_dim_count)
        self._max_target_magnitudes = target_magnitudes.amax(-1, keepdim=True)

        covariance = prior.lazy_covariance_matrix
        default_priors = find_default_priors(model, covariance, self.targets, self.group_by_element)
        self.blocks = self._build_blocks(parameters, default_priors, warp_ids, with_weights)
        self._block_sizes = [block.coordinates.stop - block.coordinates.start for block in self.blocks]
        self.size = sum(self._block_sizes)
        self.references = ParameterReferences(model, [block.name for block in self.blocks])
        self.is_weight = self._build_mask(lambda block: block.is_weight)
        self.is_in_warp = self._build_mask(lambda block: block.is_in_warp)

        self._centers = self._collect_prior_field(lambda prior: prior.center)
        self._scales = self._collect_prior_field(lambda prior: prior.scale)
        self._flat_widths = self._collect_prior_field(lambda prior: prior.flat_width)
        uses_default_prior = self._build_mask(lambda block: not (block.has_user_prior or block.is_weight))
        self._uses_default_prior = uses_default_prior.to(self.targets.device)
        self._has_heavy_tails = self._uses_default_prior & (self._flat_widths == 0)

    def group_by_element(self, values: Tensor, trailing_dim_count: int) -> Tensor:
        """Broadcast ``values`` to the model's batch shape, and reshape them to ``element_count x -1``.

        Args:
            values: A tensor whose leading dimensions are batch dimensions.
            trailing_dim_count: The number of its last dimensions that are not batch dimensions.
        """
        batch_dim_count = values.dim() - trailing_dim_count
        batch_shape = torch.broadcast_shapes(self.batch_shape, values.shape[:batch_dim_count])
        return values.expand(*batch_shape, *values.shape[batch_dim_count:]).reshape(self.element_count, -1)

    def assign_points(
        self, points: Tensor, batched: bool, warp_only: bool = False
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Replace the model's parameters by differentiable functions of ``points``.

        Call this within ``references.restore_on_exit()``.

        Args:
            points: The points. There must be exactly one unless ``batched`` is true.
            batched: Whether the points become a new first batch dimension of the model.
            warp_only: Whether to assign only the parameters of the warp.

        Returns:
            The raw values by parameter name, each with a first dimension for the points, and the
            ``point_count x element_count`` log density of the default priors. For a parameter with a prior
            of the user's, that density has the log Jacobian of the change of coordinates instead.
        """
        points = points.to(self._centers.device)
        standardized = torch.where(self._has_heavy_tails, _apply_heavy_tails(points), points)
        unconstrained = torch.addcmul(self._centers, self._scales, standardized)
        excess = (points.abs() - self._flat_widths).clamp_min(0) * self._uses_default_prior
        log_prior = excess.square().sum(-1) / -2
        if batched:
            self.references.add_batch_dimension(len(points))
        raw_values = {}
        statistics = None
        for block, values in zip(self.blocks, unconstrained.split(self._block_sizes, -1), strict=True):
            # The warp's blocks come first, and the statistics depend on them.
            if statistics is None and not block.is_in_warp:
                if warp_only:
                    break
                statistics = self._compute_statistics(len(points) if batched else 1)
            # The warp's default priors do not depend on the statistics, so they get a placeholder.
            raw, log_derivative = block.compute_raw_value(
                values, statistics or LatentStatistics(values, values)
            )
            raw_values[block.name] = raw
            self.references.set_value(block.name, raw if batched else raw[0])
            if log_derivative is not None:
                log_prior = log_prior + log_derivative.sum(-1)
        return raw_values, log_prior

    @torch.no_grad()
    def read_parameters(self) -> Tensor:
        """Return the model's current parameters as one point."""
        statistics = self._compute_statistics()
        unconstrained = self._concatenate_blocks(
            [block.read_unconstrained_value(statistics)[0] for block in self.blocks]
        )
        standardized = ((unconstrained - self._centers) / self._scales).nan_to_num(0.0, 0.0, 0.0)
        point = torch.where(self._has_heavy_tails, _invert_heavy_tails(standardized), standardized)
        return point.unsqueeze(0).cpu()

    @torch.no_grad()
    def write_parameters(self, point: Tensor) -> None:
        """Copy the values at one point into the model's parameters."""
        raw_values = self.compute_raw_values(point)
        for block in self.blocks:
            block.parameter.copy_(raw_values[block.name][0])

    @torch.no_grad()
    def compute_raw_values(self, points: Tensor) -> dict[str, Tensor]:
        """Return the raw values by parameter name, each with a first dimension for ``points``."""
        results = []
        for point in points.split(1):
            with self.references.restore_on_exit():
                raw_values, _ = self.assign_points(point, batched=False)
            results.append(raw_values)
        return {name: torch.cat([raw_values[name] for raw_values in results]) for name in results[0]}

    def compute_latent_targets(self, point_count: int = 1, all_rows: bool = False) -> tuple[Tensor, Tensor]:
        """Apply the model's current warp to the targets.

        Args:
            point_count: The number of points that are assigned to the model.
            all_rows: Whether an approximate model uses all rows too, and not an evenly spaced subset.

        Returns:
            The latent targets and the log derivative of the warp, each ``point_count x element_count x -1``
            and in float64.
        """
        if self._is_cubic or all_rows:
            warp = self.model.get_train_warp()
            targets = self.targets
        else:
            odd_stride = self.event_shape[0] // _STATISTICS_ROW_COUNT | 1
            warp = self.model.likelihood.get_warp_at(self.model.train_inputs[0][..., ::odd_stride, :])
            targets = self.targets[..., ::odd_stride]
        shape = (point_count, *self.batch_shape, *targets.shape[-len(self.event_shape) :])
        latent, log_derivative = (
            tensor.double().expand(shape).reshape(point_count, self.element_count, -1)
            for tensor in warp.to_latent_and_log_derivative(targets)
        )
        return latent, log_derivative

    def _compute_statistics(self, point_count: int = 1) -> LatentStatistics:
        latent, log_derivative = self.compute_latent_targets(point_count)
        mean = latent.mean(-1, keepdim=True)
        variance = compute_latent_variance(self._max_target_magnitudes, latent, log_derivative)
        return LatentStatistics(mean, variance.log() / 2)

    def _build_blocks(
        self,
        parameters: dict[str, nn.Parameter],
        default_priors: dict[int, DefaultPrior],
        warp_ids: set[int],
        with_weights: bool,
    ) -> list[ParameterBlock]:
        """Return the blocks of ``parameters``, each after those on which its offset and scale depend."""

        def get_sort_key(name: str) -> tuple[bool, bool]:
            parameter_id = id(parameters[name])
            has_offset = default_priors.get(parameter_id, UNKNOWN_PRIOR).offset is not None
            return parameter_id not in warp_ids, has_offset

        prior_supports = _find_parameters_with_priors(self.model)
        statistics = self._compute_statistics()
        blocks = []
        start = 0
        for name in sorted(parameters, key=get_sort_key):
            parameter = parameters[name]
            is_weight = id(parameter) not in default_priors and is_weight_parameter(self.model, name)
            if is_weight and not with_weights:
                continue
            owner, attribute = _find_owner(self.model, name)
            stop = start + parameter.numel() // self.element_count
            block = ParameterBlock(
                name=name,
                parameter=parameter,
                constraint=getattr(owner, f"{attribute}_constraint", None),
                default_prior=default_priors.get(id(parameter), UNKNOWN_PRIOR),
                coordinates=slice(start, stop),
                element_count=self.element_count,
                is_in_warp=id(parameter) in warp_ids,
                is_weight=is_weight,
                has_user_prior=id(parameter) in prior_supports,
                prior_supports=prior_supports.get(id(parameter), []),
            )
            block.resolve_default_prior(statistics)
            blocks.append(block)
            start = stop
        return blocks

    def _build_mask(self, predicate: Callable[[ParameterBlock], bool]) -> Tensor:
        """Return a CPU mask of the coordinates of the blocks that satisfy ``predicate``."""
        mask = torch.zeros(self.size, dtype=torch.bool, device="cpu")
        for block in self.blocks:
            mask[block.coordinates] = predicate(block)
        return mask

    def _collect_prior_field(self, get_field: Callable[[DefaultPrior], Tensor | float]) -> Tensor:
        """Return one field of all the default priors, as ``element_count x size``."""
        return self._concatenate_blocks(
            [block.expand_prior_field(get_field(block.default_prior)) for block in self.blocks]
        )

    def _concatenate_blocks(self, tensors: list[Tensor]) -> Tensor:
        """Concatenate one ``element_count x -1`` tensor for each block. There may be no blocks."""
        empty = self.targets.new_zeros(self.element_count, 0, dtype=torch.float64)
        return torch.cat([empty, *tensors], dim=-1)

    def _has_full_batch_shape(self, name: str, parameter: Tensor) -> bool:
        """Return whether the parameter has separate values for each batch element of the model."""
        owner, _ = _find_owner(self.model, name)
        batch_dim_count = len(self.batch_shape)
        declared_shape = tuple(getattr(owner, "batch_shape", parameter.shape[:-1]))[:batch_dim_count]
        has_known_layout = isinstance(owner, gpytorch.Module) and owner is not self.model
        return has_known_layout and parameter.shape[:batch_dim_count] == declared_shape == self.batch_shape


def compute_latent_variance(y: Tensor, latent: Tensor, log_derivative: Tensor) -> Tensor:
    """Return the variance of ``latent`` over its last dimension, which is kept with size 1.

    Where the latent targets are constant, the result is 1, or less if the targets ``y`` are small.
    """
    mean = latent.mean(-1, keepdim=True)
    variance = (latent - mean).square().mean(-1, keepdim=True)
    is_varying = variance > 1e-30 * mean.square()
    if is_varying.all():
        return variance
    constant_scale = compute_constant_target_scale(y, log_derivative).clamp_max(1)
    return torch.where(is_varying, variance, constant_scale.square())


def is_weight_parameter(model: nn.Module, name: str) -> bool:
    """Return whether the parameter ``name`` holds network weights or inducing points, not hyperparameters."""
    owner, attribute = _find_owner(model, name)
    return not isinstance(owner, gpytorch.Module) or attribute == "inducing_points"


def _find_owner(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """Return the submodule that holds the parameter ``name``, and the parameter's name in it."""
    owner_name, _, attribute = name.rpartition(".")
    return model.get_submodule(owner_name), attribute


def _apply_heavy_tails(points: Tensor) -> Tensor:
    """Map normal coordinates to heavy-tailed values, so that a value far from the center costs little."""
    return points * (1 + points * points / 10).sqrt()


def _invert_heavy_tails(values: Tensor) -> Tensor:
    return values * (2 / (1 + (1 + 0.4 * values * values).sqrt())).sqrt()


def _find_parameters_with_priors(model: TransportModel) -> dict[int, list[Constraint]]:
    """Find the learned parameters on which a registered prior depends.

    Returns:
        By the ``id`` of each such parameter, the supports of the uniform priors on its constrained value.
    """
    learned = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    supports_by_id: dict[int, list[Constraint]] = {}
    for _, module, prior, closure, _ in model.named_priors():
        with torch.enable_grad():
            prior_argument = closure(module)
            if not prior_argument.requires_grad:
                continue
            gradients = torch.autograd.grad(prior_argument.sum(), list(learned.values()), allow_unused=True)
        for (name, parameter), gradient in zip(learned.items(), gradients, strict=True):
            if gradient is None:
                continue
            constraint = model.constraint_for_parameter_name(name)
            value = parameter if constraint is None else constraint.transform(parameter)
            supports = supports_by_id.setdefault(id(parameter), [])
            if torch.equal(prior_argument, value) and isinstance(prior, Uniform):
                supports.append(prior.support)
    return supports_by_id
