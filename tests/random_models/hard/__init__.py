"""Kinds of model with several modes, contamination, steps, periods or overflowing spellings."""

from tests.random_models.hard import (
    heavy_tails,
    hierarchies,
    loadings,
    locations,
    overflow,
    symmetries,
)

HARD_SHARES = {
    symmetries.even_function: 5,
    symmetries.product: 4,
    symmetries.mixture: 5,
    symmetries.spike_and_slab: 3,
    heavy_tails.prior_conflict: 5,
    heavy_tails.contaminated_regression: 11,
    heavy_tails.contaminated_hierarchy: 7,
    locations.change_point: 7,
    locations.two_change_points: 3,
    locations.threshold: 5,
    locations.bump: 4,
    locations.cycle: 7,
    locations.two_cycles: 2,
    hierarchies.two_scales: 4,
    hierarchies.student_t_effects: 4,
    loadings.outer_product: 3,
    loadings.one_factor: 5,
    loadings.triangular_loadings: 3,
    overflow.softplus_link: 4,
    overflow.steep_sigmoid: 3,
    overflow.choices: 4,
    overflow.overflowing_deterministic: 2,
}
