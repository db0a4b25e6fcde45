"""The ways to solve a component of a model. Each is a folder, with a `protocol.Part` in it."""

# Each component goes to the first that takes it. The first is there because to read a large factor
# model as a linear one would be wasted. The last takes anything.
ROUTES = (
    "conjmc.routes.factor.part:FactorPart",
    "conjmc.routes.exact.part:ExactPart",
    "conjmc.routes.collapsed.kronecker:KroneckerPart",
    "conjmc.routes.crossed.part:CrossedPart",
    "conjmc.routes.mixture.part:MixturePart",
    "conjmc.routes.mixture.summed:SummedPart",
    "conjmc.routes.collapsed.switchpoint:LongSwitchpointPart",
    "conjmc.routes.nearly_conjugate.many_rows:ManyRowsPart",
    "conjmc.routes.quadrature.part:QuadraturePart",
    "conjmc.routes.mixture.part:LateMixturePart",
    "conjmc.routes.nearly_conjugate.part:NearlyConjugatePart",
    "conjmc.routes.nearly_conjugate.shrinkage:ShrinkagePart",
    "conjmc.routes.collapsed.part:CollapsedPart",
    "conjmc.routes.collapsed.small:SmallPart",
    "conjmc.routes.collapsed.switchpoint:SwitchpointPart",
    "conjmc.routes.pymc.part:PyMCPart",
)
