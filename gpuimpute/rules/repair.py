"""Change the fills of some columns until they obey the formulas that tie the columns together.

Two steps alternate. Forwards, each fill follows the columns that its own rule names: a total is
computed from its parts. Backwards, a value that cannot give way moves the fills that it depends on:
an observed total moves its filled parts, and an observed end pulls a filled start before it.

A fill that no value can make obey the rules is left as NaN. No row depends on another.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.rules.formula import Formula, holds_text
from gpuimpute.rules.formula_columns import FormulaColumns, on_grid, rounding_error
from gpuimpute.rules.rule import LOWER_BOUNDS, STRICT_BOUNDS

# Moving the parts of one rule can break another. Three rounds settle nearly all rows. Further
# rounds serve only equations that share parts, whose misses fall by a constant factor in each.
_ROUNDS_FOR_ALL, _MOST_ROUNDS = 3, 25
_ROWS_AT_ONCE = 2**16  # Their candidates take about 100 MB. Fewer would need more array calls.
_COMMON_LEVELS = 32  # A category tries this many levels, and those that the formula names.
# A number tries these distances to each side, in widths of its observed range.
_DISTANCES = 2.0 ** np.array([-6, -4, -2, -1, 0, 2, 5, 10, 20])
_HALVINGS = 60  # These narrow any interval to the precision of float64.
_EQUAL = 1e-9  # Two numbers that differ by less than this share of their size are equal.
# Values are typed with few digits, so they may miss their formula by this share of their range.
_TYPING_ERROR = 0.005


@dataclass(frozen=True)
class Constraint:
    """One thing that the rule of column `j` asks: a bound, an equation, or a clause of only_if."""

    j: int
    key: str
    formula: Formula

    def miss(self, columns: FormulaColumns) -> Array:
        """How far each row is from meeting it. That is 0 where it is met or does not arise.

        The miss of an equation has a sign, and that of a condition is 1.
        """
        return self.miss_given(columns, self.evaluate(columns))

    def evaluate(self, columns: FormulaColumns) -> Array:
        """The value of the formula in each row."""
        method = columns.holds if self.key == "only_if" else columns.evaluate
        return method(self.j, self.formula)

    def miss_given(self, columns: FormulaColumns, evaluated: Array) -> Array:
        """`miss`, given what `evaluate` returned for these rows."""
        xp, grid = columns.xp, columns.grid(self.j)
        if self.key == "only_if":
            # A cell misses its condition if it has a value where the condition is not true.
            return (~xp.isnan(columns.values[self.j]) & (evaluated != 1)) * 1.0
        own = columns.number(self.j)
        if self.key == "equals":
            differs = abs(own - on_grid(evaluated, grid, xp)) > rounding_error(own)
            return xp.where(differs, own - evaluated, 0.0)
        shortfall = evaluated - own if self.key in LOWER_BOUNDS else own - evaluated
        slack = rounding_error(own) if grid else 0.0
        if self.key in STRICT_BOUNDS:
            # `below` and `above` speak of gaps only. A fill that is exactly at the limit misses it
            # too, so its miss is made just larger than 0.
            is_missed = columns.is_fill[self.j] & (shortfall >= -slack)
            return xp.where(is_missed, xp.fmax(shortfall, 1e-300), 0.0)
        return xp.where(shortfall > slack, shortfall, 0.0)

    def is_broken(self, columns: FormulaColumns) -> Array:
        """The rows that plainly contradict it. An unknown value contradicts nothing."""
        if self.key == "only_if":
            return (self.evaluate(columns) == 0) & ~columns.xp.isnan(columns.values[self.j])
        low, high = columns.rule(self.j).extremes
        tolerance = _TYPING_ERROR * (high - low) if self.key == "equals" else 0.0
        return abs(self.miss(columns)) > tolerance

    def is_missed_by_fills(self, columns: FormulaColumns) -> Array:
        """The rows whose filled parts miss an equation by more than their own rounding explains."""
        xp, formula = columns.xp, self.evaluate(columns)
        tolerance = _EQUAL * abs(columns.number(self.j))
        for part in self.parts(columns):
            for step in (1, -1) if columns.grid(part) else ():
                nudged = replace(columns, values=dict(columns.values))
                nudged.set_fills(part, columns.values[part] + step / columns.grid(part))
                # A miss of a whole step is not rounding, since that step would have mended it.
                tolerance = xp.fmax(tolerance, 0.999 * abs(self.evaluate(nudged) - formula))
        return self.has_filled_part(columns) & (abs(self.miss_given(columns, formula)) > tolerance)

    def parts(self, columns: FormulaColumns) -> list[int]:
        return columns.parts(self.j, self.formula)

    def has_filled_part(self, columns: FormulaColumns) -> Array:
        found = columns.xp.zeros(columns.is_fill[self.j].shape, bool)
        for part in self.parts(columns):
            found |= columns.is_fill[part]
        return found


def constraints(columns: FormulaColumns, j: int) -> Iterator[Constraint]:
    """All that the formulas of column `j`'s rule ask."""
    for key, formula in columns.rule(j).formulas.items():
        for clause in formula.clauses() if key == "only_if" else [formula]:
            yield Constraint(j, key, clause)


def repair(columns: FormulaColumns) -> None:
    """Change the fills of `columns` until none breaks a rule. Some may end as NaN."""
    ruled = [j for j in columns.rules.by_column if j in columns.values]
    tying = [c for j in reversed(ruled) for c in constraints(columns, j) if c.parts(columns)]
    equations = [constraint for constraint in tying if constraint.key == "equals"]
    # What each fill would be if its own rule let it. The backward step revises these.
    proposed = dict(columns.values)
    for number in range(_MOST_ROUNDS):
        _follow_rules(columns, ruled, proposed, final=False)
        is_late, changed = number >= _ROUNDS_FOR_ALL, False
        for constraint in equations if is_late else tying:
            changed |= _move_parts(columns, constraint, proposed, is_late)
        if not changed:
            break
    _follow_rules(columns, ruled, proposed, final=True)
    for constraint in tying:
        _give_up(columns, constraint)
    _follow_rules(columns, ruled, proposed, final=True)


def _is_unmet(columns: FormulaColumns, constraint: Constraint) -> Array:
    slack = _EQUAL * abs(columns.number(constraint.j)) if constraint.key == "equals" else 0.0
    return abs(constraint.miss(columns)) > slack


def _give_up(columns: FormulaColumns, constraint: Constraint) -> None:
    """Empty the fills that still break a constraint, since no value was found that meets it."""
    broken = constraint.is_broken(columns)
    if constraint.key == "equals":
        broken &= constraint.is_missed_by_fills(columns)
    for part in constraint.parts(columns):
        columns.set_fills(part, columns.xp.where(broken, np.nan, columns.values[part]))
        columns.is_fill[part] = columns.is_fill[part] & ~broken


def _follow_rules(
    columns: FormulaColumns, ruled: list[int], proposed: dict[int, Array], final: bool
) -> None:
    """The forward step: give each fill the value nearest its proposal that its own rule allows."""
    for j in ruled:
        rule = columns.rule(j)
        columns.set_fills(j, proposed[j])
        if rule.sets_values:
            _set_values(columns, j, final)
        if rule.only_if is not None:
            applies = columns.holds(j, rule.formulas["only_if"]) == 1
            columns.set_fills(j, columns.xp.where(applies, columns.values[j], np.nan))


def _set_values(columns: FormulaColumns, j: int, final: bool) -> None:
    """Compute, bound and round the fills of column `j`. If `final`, empty those that cannot be."""
    xp, rule = columns.xp, columns.rule(j)
    low, high = columns.limits(j)
    if rule.equals is None:
        wanted = columns.number(j)
    else:
        wanted = columns.evaluate(j, rule.formulas["equals"]) + xp.zeros(columns.values[j].shape)
    if not final and expects_no_negatives(columns, j):
        # Holding the fill at zero breaks its equation, which makes the backward step move a part.
        low = xp.fmax(low, 0.0)
    # The firm limits win a conflict, because a filled column in the other bound can still move.
    bounded = xp.clip(wanted, low, high)
    columns.set_fills(j, columns.nearest_allowed(j, bounded, *columns.firm_limits(j)))
    if final:
        found = columns.number(j)
        obeys = (low <= found) & (found <= high)
        if rule.equals is not None:
            obeys &= abs(found - on_grid(wanted, columns.grid(j), xp)) <= _EQUAL * abs(found)
        columns.set_fills(j, xp.where(obeys, columns.values[j], np.nan))


def expects_no_negatives(columns: FormulaColumns, j: int) -> bool:
    """Whether a computed column looks like a count or an amount, and has no bound of its own."""
    rule = columns.rule(j)
    least, greatest = rule.extremes
    is_unbounded = rule.equals is not None and not any(rule.given(LOWER_BOUNDS))
    return is_unbounded and 0 <= least < greatest and columns.schema.modelled[j].kind != "datetime"


def _move_parts(
    columns: FormulaColumns, constraint: Constraint, proposed: dict[int, Array], is_late: bool
) -> bool:
    """The backward step: move the filled parts where it is not met. Return whether any moved."""
    xp, parts = columns.xp, constraint.parts(columns)
    unmet = constraint.is_missed_by_fills(columns) if is_late else _is_unmet(columns, constraint)
    all_rows = xp.nonzero(unmet & constraint.has_filled_part(columns))[0]
    needed = {constraint.j, *parts}
    needed = needed.union(*map(columns.parts, needed))
    changed = False
    for first in range(0, len(all_rows), _ROWS_AT_ONCE):
        rows = all_rows[first : first + _ROWS_AT_ONCE]
        some = columns.take(rows, needed)
        their_proposals = {part: proposed[part][rows] for part in parts}
        # If equations still conflict in a late round, their solution may be outside the ranges.
        _share_the_move(some, constraint, their_proposals, within_range=not is_late)
        for part in parts:
            moved, is_known = some.values[part], ~xp.isnan(some.values[part])
            changed |= bool((is_known & (moved != columns.values[part][rows])).any())
            columns.values[part], proposed[part] = (
                columns.values[part].copy(),
                proposed[part].copy(),
            )
            columns.values[part][rows] = moved
            proposed[part][rows] = xp.where(is_known, moved, proposed[part][rows])
    return changed


def _share_the_move(
    columns: FormulaColumns, constraint: Constraint, proposed: dict[int, Array], within_range: bool
) -> None:
    """Move each filled part by its share, within its observed range if `within_range`.

    What is still missing after that is made up by the first part that can, whatever its range.
    """
    xp, parts = columns.xp, list(proposed)
    sign = xp.sign(constraint.miss(columns))
    for number, part in enumerate(parts):
        before = columns.values[part]
        _move(columns, part, constraint, sign, within_range)
        if constraint.key != "only_if" and not columns.schema.modelled[part].levels:
            # Each number goes only its share of the way, and leaves the rest to the later parts.
            n_movable = xp.maximum(sum(columns.is_fill[k] * 1.0 for k in parts[number:]), 1)
            shared = before + (columns.values[part] - before) / n_movable
            shared = on_grid(shared, columns.grid(part), xp)
            columns.set_fills(part, xp.where(n_movable > 1, shared, columns.values[part]))
    for part in parts:
        # A part that was emptied because it did not apply comes back if this rule needs it.
        is_needed = xp.isnan(columns.values[part]) & (constraint.miss(columns) != 0)
        columns.set_fills(part, xp.where(is_needed, proposed[part], columns.values[part]))
        _move(columns, part, constraint, sign, within_range=False)


def _move(
    columns: FormulaColumns, j: int, constraint: Constraint, sign: Array, within_range: bool
) -> None:
    """Give column `j`'s fills the nearest value that meets a constraint, or else comes closest.

    `sign` is that of each row's first miss. A value that overshoots an equation counts as meeting
    it, so that the solution lies between that value and the start.
    """
    xp, start = columns.xp, columns.values[j]
    start_miss = constraint.miss(columns) * sign
    movable = columns.is_fill[j] & ~xp.isnan(start) & (start_miss > 0)
    if not movable.any():
        return

    def trying(values: Array) -> FormulaColumns:
        return replace(columns, values=columns.values | {j: values})

    def miss_at(values: Array) -> Array:
        formula = constraint.evaluate(tried := trying(values))
        miss = xp.maximum(constraint.miss_given(tried, formula) * sign, 0.0)
        # A value at which the formula has none, such as the root of a negative, meets nothing.
        return xp.where(xp.isnan(formula), np.inf, miss)

    candidates = xp.where(movable, _candidates(columns, j, constraint.formula, within_range), start)
    misses = miss_at(candidates)
    winners = misses.argmin(axis=0), xp.arange(len(start))
    best = xp.where(misses[winners] < start_miss, candidates[winners], start)
    if not columns.schema.modelled[j].levels:
        failing = xp.where(movable & (misses[winners] == 0), start, best)
        guesses = _around_linear_solution(trying(xp.stack([failing, best])), j, constraint)
        best = _bisect(columns, j, miss_at, failing, best, guesses)
    columns.values[j] = best


def _candidates(columns: FormulaColumns, j: int, formula: Formula, within_range: bool) -> Array:
    """Return (candidates, n) values that column `j` may take, the nearest or commonest first."""
    xp, column, start = columns.xp, columns.schema.modelled[j], columns.values[j]
    low, high = columns.firm_limits(j)
    if column.levels:
        named = {*formula.constants, *map(str, formula.constants)}
        tried = [k for k, level in enumerate(column.levels) if k < _COMMON_LEVELS or level in named]
        codes = xp.asarray(np.array(tried, np.float64))[:, None]
        if holds_text(column):
            return codes
        levels = xp.asarray(np.array(column.levels, np.float64)[tried])[:, None]
        return xp.where((low <= levels) & (levels <= high), codes, start)
    least, greatest = columns.rule(j).extremes
    if within_range:
        low, high = xp.fmax(low, xp.fmin(least, start)), xp.fmin(high, xp.fmax(greatest, start))
    elif least >= 0 and column.kind != "datetime":
        # A column that was never negative does not become so, unless its rule allows it.
        low = xp.where(xp.isinf(low), xp.fmin(0.0, start), low)
    width = greatest - least or abs(greatest) or 1.0
    steps = np.outer(_DISTANCES * width, [1, -1]).reshape(-1, 1)
    # The constants of the formula are the only values that meet a condition such as "x == 3".
    constants = [float(c) for c in formula.constants if not isinstance(c, str)]
    constant_rows = xp.asarray(np.array(constants))[:, None] + xp.zeros(len(start))
    numbers = xp.concatenate([start + xp.asarray(steps), constant_rows])
    return columns.nearest_allowed(j, numbers, low, high)


def _around_linear_solution(ends: FormulaColumns, j: int, constraint: Constraint) -> list[Array]:
    """Two close values of column `j`, between which the formula is met if it is linear in `j`.

    Column `j` of `ends` is (2, n): a value that fails in each row, and one that does not.
    """
    if constraint.key == "only_if":
        return []
    (failing, meeting), own = ends.values[j], ends.number(constraint.j)
    formula = constraint.evaluate(ends)
    slope = (formula[1] - formula[0]) / (meeting - failing)
    solution = failing + (own - formula[0]) / slope
    margin = 4 * rounding_error(abs(own / slope) + abs(failing) + abs(meeting))
    if grid := ends.grid(j):
        margin = margin + 1 / grid
    return [solution - margin, solution + margin]


def _bisect(
    columns: FormulaColumns,
    j: int,
    miss_at: Callable[[Array], Array],
    failing: Array,
    meeting: Array,
    guesses: list[Array],
) -> Array:
    """Return the value nearest to `failing` that has no miss, found between it and `meeting`.

    The `guesses` are tried before any midpoint. For a sum they save most of the halvings.
    """
    xp, grid = columns.xp, columns.grid(j)
    precision = abs(meeting - failing) * 2.0**-_HALVINGS
    for step in range(len(guesses) + _HALVINGS):
        is_guess = step < len(guesses)
        tried = on_grid(guesses[step] if is_guess else failing / 2 + meeting / 2, grid, xp)
        lower, upper = xp.minimum(failing, meeting), xp.maximum(failing, meeting)
        is_open = (lower < tried) & (tried < upper) & (upper - lower > precision)
        if not (is_guess or is_open.any()):
            break
        meets = miss_at(tried) == 0
        meeting = xp.where(is_open & meets, tried, meeting)
        failing = xp.where(is_open & ~meets, tried, failing)
    return meeting
