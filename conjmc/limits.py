"""The limits that decide a model's route, and the sizes of chunks. Each comes with its reason.

Work is counted in array elements computed, at about a nanosecond each.
"""

# Unknowns that cannot be integrated out

# A grid grows tenfold or more with each. `route="quadrature"` allows one more.
MAX_QUADRATURE = 3
# Beyond this an independent proposal is seldom accepted.
MAX_COLLAPSED = 40
# With more, a thorough search for modes takes seconds, so there must be signs that it will pay.
MAX_UNSCREENED = 12
# With priors that are not Normal. From here the nearest Gaussian model is quicker than proposals.
MIN_GUIDED_COEFFICIENTS = 8
# A plain regression with Student-t noise gets the most thorough search for modes up to here.
MAX_STUDENT_T_REGRESSION = 30
MAX_STUDENT_T_INPUTS = 10_000  # numbers in its data, beyond which that search is too slow
# In a composite such as an autoregression. With more, integrating it out does not pay.
MAX_COMPOSITE_UNKNOWNS = 12

# Of a softmax over a field: each is a linear predictor, and each pair has a term in the precision.
MAX_CATEGORIES = 30
# Of a product, as in a sequential ordinal model: each is a term, and reading takes their square.
MAX_FACTORS = 50

# Of a mixture: each has a case that is read alone, and a pass over the rows in each sweep.
MAX_COMPONENTS = 100
# Not conjugate given a mixture's labels. Each takes an evaluation for each gradient.
MAX_MIXTURE_REMAINDER = 120

# Of a factor model. Each coefficient that columns share is one more column of the design, and the
# parameters of the scales' priors take turns to move.
MAX_SHARED_COEFFICIENTS, MAX_SCALE_PARENTS = 30, 40

# Whether integrating out is quicker than NUTS

# Of one density of a regression with a link, so about 2,000 rows: beyond it a grid takes seconds.
MAX_QUADRATURE_WORK_FOR_DRAWS = 30_000
# Values of a switchpoint that are enumerated in the time that a sampler takes, half a second: with
# a quadrature for each, and with a closed form.
MAX_QUADRATURES_FOR_DRAWS, MAX_CLOSED_FORMS_FOR_DRAWS = 60, 400
# Of a Gaussian process on a grid. Fewer cells are cheap to treat as all linked. Proposals for more
# other unknowns would outlast NUTS.
MIN_KRONECKER_CELLS, MAX_KRONECKER_REMAINDER = 100, 5
MAX_GAP_RATIO = 200  # in a switchpoint's series: proposals in the longest gap must hit the shortest
MARGINAL_EVALUATIONS = 10_000  # of the remainder's density, in a typical run
NUTS_START_WORK, NUTS_WORK_PER_INPUT = 2e9, 1e6  # to compile, and a run's passes over the data
NUTS_WORK_PER_VALUE = 100  # of an evaluation's parameter values, which NUTS computes too
INDEPENDENCE_GAIN = 4  # effective draws here for each that NUTS gets
# Of a small model's whole density, with its search: Newton's method takes some for each pair of
# unknowns. A run of NUTS, with compiled gradients, costs as much as the third.
SMALL_EVALUATIONS, SMALL_EVALUATIONS_PER_PAIR, NUTS_EVALUATIONS = 25_000, 600, 12_000
LOOP_WORK = 20_000  # of an op that is called from Python for each point
# Of planning one value of a discrete variable, and of also integrating over others given it.
CASE_WORK, CONTINUOUS_CASE_WORK = 1_500_000, 40_000_000
CASE_WORK_PER_INPUT = 30  # each value reads the data anew

# Whether drawing crossed factors in turn is quicker than integrating them all out

# Effects that would be left all linked. With fewer, a run factors them in a few seconds.
MIN_CROSSED_CORE = 300
# Sweeps that cost as much as one such factorisation, and the most for an effective draw.
MIN_CROSSED_GAIN, MAX_CROSSED_SWEEPS = 3, 25
# Unknowns that are drawn with every factor: small variables up to the first, and then only those
# that are no factor, as they have more than the third linked to each other.
SMALL_BORDER, MAX_CROSSED_BORDER, MAX_EFFECTS_PER_LEVEL = 64, 300, 4

# Accuracy

# In the log evidence: far below the Monte Carlo error of any run that a user would make.
QUADRATURE_TOLERANCE = 1e-4
# Half a second of nodes, but enough for three dimensions, and no more than fit in memory.
QUADRATURE_WORK, MIN_QUADRATURE_NODES, MAX_QUADRATURE_NODES = 5e8, 30_000, 300_000
MAX_EVIDENCE_ERROR = 0.0125  # of a Monte Carlo log evidence, which holds to four times as much
MAX_QUADRATURE_MODES = 48  # each may need a grid of its own
MAX_PROPOSALS_PER_DRAW = 50  # more rejections mean that the grid missed a feature
MIN_PROPOSAL_EFFICIENCY = 0.03  # below it, the collapsed sampler sticks
# In correcting the nearest Gaussian model: the steps of a path, and the paths for a new draw.
# Beyond these it is no better a guide than the mass matrix of NUTS.
MAX_CORRECTION_STEPS, MAX_CORRECTION_TIME = 24, 32
MAX_UNCOVERED_MASS = 0.02  # where the proposal seldom goes; more, and the chains would miss it
# That one search for modes may miss and still agree with the others: within each method's error.
MAX_MISSED_MASS, MAX_MISSED_MASS_IN_QUADRATURE = 2e-3, 3e-5
MAX_UNDEFINED_SHARE = 0.02  # of proposals whose density rounding hides; more may hide mass
MAX_ROUNDING = 0.1  # in a log density, beyond which it counts as unknown
MAX_CONDITION = 1e12  # leaves four of float64's sixteen digits
MAX_SCAN_WORK = 3e10  # of the scans for an unknown period: some minutes

# Memory: each keeps one structure to a few GB

MAX_DENSE = 6000  # Gaussian unknowns that all depend on each other
MAX_VARYING_DENSE = 1300  # the same, if their coefficients all vary: `MAX_PRODUCTS` allows no more
MAX_CUMSUM = 4000  # terms, each of which depends on all before it
MAX_FILL = 100_000_000  # entries that a sparse factorisation adds in one step
MAX_PAIRS = 40_000_000  # of entries that a factorisation multiplies, or that two blocks share
MAX_PRODUCTS = 100_000_000  # of coefficients that depend on the remainder
MAX_FACTOR_ENTRIES = 40_000_000  # in the dense tables of one crossed factor
MAX_AFFINE_ENTRIES = 250_000_000
MAX_MIXTURE_STATISTICS = 50_000_000  # of all the rows, such as y and its square
MAX_MIXTURE_MARGINS = 400_000  # entries of the precisions of each pattern of gaps and component
MAX_MATRIX_TERMS = 50_000_000  # in a product of matrices of variables
MAX_POLYNOMIAL_TERMS, MAX_POLYNOMIAL_ENTRIES = 1000, 300_000_000  # in one element, and in all
# Of a `MatrixNormal` whose cells all depend on each other.
MAX_FREE_MATRIX_CELLS, MAX_OBSERVED_MATRIX_CELLS = 200, 2000
# Unless it is all Normal, a factor model's table is dense, so must be small or not mostly gaps.
MAX_CELLS_PER_OBSERVATION, MAX_SPARSE_TABLE_CELLS = 50, 10_000
DENSE_CELLS_PER_OBSERVATION = 8  # with more, sparse products are the quicker

# Chunks, in array elements. A change to one that cuts up draws changes seeded results.

CHUNK_ELEMENTWISE = 2**16  # cheap passes, whose temporaries must stay in a core's cache
CHUNK_ROWS = 2**17  # a density or a statistic of data, with a few temporaries a row
CHUNK_MARGINAL = 2**17  # a remainder's density: with more, each chunk faults its pages in anew
CHUNK_POINTS = 2**18  # a density at many points, where each call has a graph's overhead
CHUNK_MATRIX = 2**19  # products and factorisations, which reuse what is in the shared cache
CHUNK_STACK = 2**20  # stacks of small matrices or graphs, which one NumPy call loops over
CHUNK_DECISION = 2**21  # draws that are reduced at once, so are never held together
CHUNK_DENSE = 2**22  # dense copies of sparse or repeated arrays: 32 MB
CHUNK_FORWARD = 2**24  # unobserved children, whose whole graph is walked for each chunk
CHUNK_DRAW_BYTES = 2**26  # draws of all free variables, of which only `var_names` are kept
# Of a chain's run: the most that Ctrl-C loses.
CHUNK_SWEEPS, CHUNK_FACTOR_WORK, CHUNK_COLLAPSED_WORK = 250, 20_000_000, 2e8
