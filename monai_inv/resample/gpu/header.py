"""The layout of a packed plan: the one int64 array from which a kernel reads every size, stride and weight.

No number is a kernel's own argument. Triton would recompile for an integer that is 1 or a multiple of 16, and round a
float to float32. A float is stored as its bits, in the type that the kernel computes in.
"""

import triton.language as tl

# A kernel may read only those globals that are marked as constants.

# A call's settings are an array of their own: the two flags of `defaults.LabelMapTest`, which fill a label map gets,
# and the bits of each output channel's fill, FILL_STRIDE apart. Every plan starts with zeros in these entries, and so
# serves as the default settings.
HAS_FRACTION, HAS_SMALL_VALUE, LABEL_FILL, FILL_STRIDE, FILL = map(tl.constexpr, range(5))

# The values of LABEL_FILL. The highest that any block of the source asks for holds.
GIVEN_FILL, ZERO_FILL, MINIMUM_FILL = map(tl.constexpr, range(3))

# Scalars. NEAREST_PLAN is the offset of the plan to use for a label map, or 0.
NEAREST_PLAN, CHANNEL_COUNT, CHANNEL_STRIDE, VOXEL_COUNT, VIEW_START, MODE, EDGE = map(tl.constexpr, range(5, 12))
STAGE_COUNT, FIELDS_START, THRESHOLD, FLAGS = map(tl.constexpr, range(12, 16))

# The first of three entries, one for each axis. ROW_COUNT is the output's shape, unless rows are paired.
SHAPE, ROW_COUNT, TILE_BITS, TABLE_START, TAP_COUNT, VIEW_LENGTH, VIEW_STRIDE, PARITY = map(
    tl.constexpr, range(16, 40, 3)
)

# When accumulating, the source channel of each channel follows. Then come the axis tables or the stages.
CHANNEL_ORDER = tl.constexpr(40)

# An axis table is stored by column. For nearest and linear, a row is the offset of the lighter tap, the step to the
# heavier one, that one's weight, and the weight that is inside the view. One tap counts as two equal ones.
OFFSET, STEP, WEIGHT, COVERAGE = map(tl.constexpr, range(4))

# A paired row holds two consecutive output indices that read the same two source indices, OFFSET and OFFSET + STEP.
# Bits 0 to 3 of SELECTORS are set where the lighter and the heavier tap of the first and of the second output are the
# latter source index. Bit 4 is set if there is a second output.
SECOND_WEIGHT, SECOND_COVERAGE, FIRST_INDEX, SELECTORS = map(tl.constexpr, range(4, 8))

# How coordinates are found: by table, in fixed point, in float64, or in float64 with deformations.
ALIGNED, FIXED_POINT, FLOAT64, DEFORMED = map(tl.constexpr, range(4))
FRACTION_BITS = tl.constexpr(40)

VALUES, ARGMAX, MASK = map(tl.constexpr, range(3))

# The bits of FLAGS, for accumulating.
HAS_SQUARES, HAS_ENTROPY, HAS_VOLUMES, IS_EXCLUSIVE = map(tl.constexpr, (1, 2, 4, 8))
