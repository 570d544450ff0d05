"""The layers of a transport process: white noise -> copula -> kernel -> warp -> data."""

from .._core.default_prior import DefaultPrior
from .._core.hyperparameters import Hyperparameter
from .copulas.archimedean import ArchimedeanCopula
from .copulas.copula import EllipticalCopula
from .copulas.families import AliMikhailHaq, Clayton, Frank, Gumbel, Joe
from .copulas.gaussian import Gaussian
from .copulas.mixing import Mixing
from .copulas.scale_mixture import ScaleMixture
from .copulas.student_t import StudentT
from .deep import DeepTransport
from .maps import CovarianceTransport, MarginalTransport, RadialTransport, Transport
from .warps.affine import Affine
from .warps.bend import Bend
from .warps.box_cox import BoxCox
from .warps.chain import Chain
from .warps.location_scale import Curve, LocationScale
from .warps.log import Log
from .warps.logit import Logit
from .warps.reflected import Reflected
from .warps.rescale import Rescale
from .warps.sinh_arcsinh import SinhArcsinh
from .warps.spline import Spline
from .warps.support import Growth, Support
from .warps.warp import Warp

__all__ = [
    "Affine",
    "AliMikhailHaq",
    "ArchimedeanCopula",
    "Bend",
    "BoxCox",
    "Chain",
    "Clayton",
    "CovarianceTransport",
    "Curve",
    "DeepTransport",
    "DefaultPrior",
    "EllipticalCopula",
    "Frank",
    "Gaussian",
    "Growth",
    "Gumbel",
    "Hyperparameter",
    "Joe",
    "LocationScale",
    "Log",
    "Logit",
    "MarginalTransport",
    "Mixing",
    "RadialTransport",
    "Reflected",
    "Rescale",
    "ScaleMixture",
    "SinhArcsinh",
    "Spline",
    "StudentT",
    "Support",
    "Transport",
    "Warp",
]
