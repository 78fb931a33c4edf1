"""Decide each CSV column's type and spelling from its survey, and never guess in silence."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace
from itertools import product

import pyarrow as pa

from gpuimpute.errors import InputError
from gpuimpute.io.base import Expected
from gpuimpute.io.delimited.profile import Survey, are_markers
from gpuimpute.io.styles import MAX_DECIMALS, MAX_PRECISION, Style, parse_times, spell_time
from gpuimpute.progress import warn_caller
from gpuimpute.settings import mention

# Among numbers, words are mistakes when they are this rare or this few. Otherwise the column
# holds codes, some of which happen to be all digits.
STRAY_SHARE = 0.1
STRAY_WORDS = 2
MANY_VALUES = 20

_OTHER = {".": ",", ",": "."}
_TEXT = Style("text")


class Verdicts:
    """What a whole file's survey means.

    Attributes
    ----------
    styles : list of Style
    own_markers : list of tuples
        The cells that are gaps in each column.
    markers : Counter
        The file's gaps, by how they are spelled.
    """

    def __init__(self, survey: Survey, sep: str, expected: Expected) -> None:
        self.survey, self.options, self.sep = survey, survey.options, sep
        self.counts = Counter[str]()
        self._all = {kind: counts.tolist() for kind, counts in survey.counts.items()}
        n = survey.counts["observed"]
        fits = {kind: (counts == n) & (n > 0) for kind, counts in list(survey.counts.items())}
        # A column that reads in only one way tells how the others are meant.
        self._marks = [mark for mark in ".," if (fits[mark] & ~fits[_OTHER[mark]]).any()]
        guessed = [pattern for pattern in survey.patterns if pattern not in survey.given_patterns]
        alone = sum((fits[pattern] for pattern in guessed), n * 0) == 1
        self._orders = {pattern[:2] for pattern in guessed if (fits[pattern] & alone).any()}
        self.styles, unused, texts = [], set(self.options.unused), set(self.options.texts)
        self._categorical = set(self.options.categorical)
        for j, name in enumerate(survey.names):
            self.j, self.name = j, name
            self.counts = Counter({kind: counts[j] for kind, counts in self._all.items()})
            fitted = expected.get(name, expected.get(j)) if expected else None
            self.used = (expected is None or fitted is not None) and name not in unused
            self.used &= not self.options.lenient
            if name in texts:
                self.styles.append(_TEXT)
            elif fitted is not None and fitted.kind != "empty":
                self.styles.append(self._conform(fitted))
            else:
                self.styles.append(self._choose())
        self._settle_markers()

    def _fits(self, kind: str) -> bool:
        return self.counts[kind] == self.counts["observed"]

    def _choose(self) -> Style:
        counts, given = self.counts, self.options.date_format
        if not counts["observed"]:
            return Style("empty")
        if given and self._fits(given):
            return self._dated(given)
        if self._fits("boolean"):
            return self._boolean()
        if self._fits("time") or self._fits("zoned"):
            return Style("time", example=self.survey.longest_time[self.j])
        declared = self.name in self._categorical
        if self._fits("number") and not (
            declared and counts["dressed"] and not self.options.decimal
        ):
            try:
                style = self._numeric()
            except InputError:
                if self.used and not declared:
                    raise
                return _TEXT
            is_code = counts["zero padded"] or counts["too long"]
            return (
                _TEXT
                if is_code and not (counts[f"fraction {style.decimal}"] or counts["scientific"])
                else style
            )
        if not declared and (pattern := self._pattern()):
            return self._dated(pattern)
        if self.used and not declared:
            self._object_to_text()
        return _TEXT

    def _conform(self, fitted: Style) -> Style:
        """Read the column as a model needs it. Its fills are rounded as they were when fitted."""
        if fitted.kind == "text":
            return fitted
        if not self.counts["observed"]:
            number = fitted.kind in ("integer", "number") and len(self._marks) == 1
            mark = self.options.decimal_mark or (self._marks[0] if number else fitted.decimal)
            return fitted if mark == fitted.decimal else replace(fitted, decimal=mark, thousands="")
        if fitted.kind == "boolean":
            if not self._fits("boolean"):
                raise self._stray("boolean", fitted=True)
            return fitted if fitted.example else self._boolean()
        if fitted.kind == "time":
            return self._conform_time(fitted)
        if not self._fits("number"):
            raise self._stray("number", fitted=True)
        found = self._numeric(fitted)
        units = [(style.prefix + style.suffix).strip() for style in (fitted, found)]
        if all(units) and units[0] != units[1]:
            raise InputError(
                f"Column {self.name!r} was fitted in {units[0]}, but is in {units[1]}."
            )
        kind = "integer" if fitted.kind == found.kind == "integer" else "number"
        if found.precision:
            return replace(found, kind="number")
        thousands = found.thousands or fitted.thousands.replace(found.decimal, "")
        return replace(
            found, kind=kind, decimals=fitted.decimals, padding=fitted.padding, thousands=thousands
        )

    def _conform_time(self, fitted: Style) -> Style:
        for known in filter(None, (self.options.date_format, fitted.pattern)):
            if self._fits(known):
                return Style("time", pattern=known)
        if self._fits("time") or self._fits("zoned"):
            found = Style("time", example=self.survey.longest_time[self.j])
            same = not fitted.pattern and found.type in (fitted.type, pa.date32())
            return fitted if same and bool(found.zone) == bool(fitted.zone) else found
        if not fitted.pattern and (pattern := self._pattern()):
            return self._dated(pattern)
        raise self._stray(self._nearest_time(), fitted=True)

    def _boolean(self) -> Style:
        first = self.survey.examples[self.j][0]
        return Style(
            "boolean", example="TRUE" if first.isupper() else "true" if first.islower() else "True"
        )

    def _numeric(self, fitted: Style | None = None) -> Style:
        survey, counts, j = self.survey, self.counts, self.j
        dress = survey.dress.get(j, {})
        units = sorted(unit for unit in dress if any(unit))
        if (
            len({"".join(unit).strip() for unit in units}) > 1
            or 0 < counts["unit"] < counts["observed"]
        ):
            raise InputError(
                f"The numbers in column {self.name!r} are not all in one unit, such as "
                f"{''.join(units[0]).strip()}. Correct them, or pass "
                f"{mention('categorical', self.name)}."
            )
        mark = self._decimal_mark(fitted, "".join(units[0]).strip() if units else "")
        groups = re.findall(rf"[^\d{mark}eE+-]", "".join(dress.values()))
        thousands = groups[0] if groups else _OTHER[mark] * bool(counts[f"fraction {_OTHER[mark]}"])
        whole = not (counts[f"fraction {mark}"] or counts["scientific"] or counts["too long"])
        decimals, precision = int(survey.decimals[mark][j]), 0
        if counts["inexact"] and not whole:
            needed = int(survey.whole_digits[j]) + decimals
            precision = 38 if needed <= 38 else MAX_PRECISION if needed <= MAX_PRECISION else 0
        return Style(
            "integer" if whole else "number",
            decimals,
            int(survey.padding[mark][j]) % MAX_DECIMALS,
            decimal=mark,
            thousands=thousands,
            prefix=units[0][0] if units else "",
            suffix=units[0][1] if units else "",
            precision=precision,
        )

    def _decimal_mark(self, fitted: Style | None, unit: str) -> str:
        counts, given = self.counts, self.options.decimal_mark
        marks = [mark for mark in given or ".," if self._fits(mark)]
        if not marks:
            raise self._stray(given or max(".,", key=counts.__getitem__), fitted is not None)
        if len(marks) == 1:
            return marks[0]
        seen = "," if counts["fraction ,"] else "."
        if self.sep == "," and seen == ".":
            return "."
        if len(self._marks) == 1:
            return self._marks[0]
        if not counts[f"fraction {seen}"] or (fitted is not None and fitted.decimals is not None):
            return fitted.decimal if fitted else "."
        if unit in ("$", "£", "¥", "₹") or (
            self.sep == "," and counts["fraction ,"] < counts["observed"]
        ):
            return "."
        doubt = (
            f"In column {self.name!r}, a number such as 1{seen}020 may be about one or about a "
            f"thousand. Pass {mention('decimal', seen)} for the first, or "
            f"{mention('thousands', seen)} for the second."
        )
        if seen == ",":
            raise InputError(doubt)
        if self.sep == ";" and self.used:
            warn_caller(f"{doubt} It is read as the first.")
        return "."

    def _pattern(self) -> str | None:
        """The one way in which all the column's dates read, if there is one."""
        fitting = [pattern for pattern in self.survey.patterns if self._fits(pattern)]
        if len({pattern[:2] for pattern in fitting}) > 1:
            fitting = [
                pattern for pattern in fitting if {pattern[:2]} == self._orders & {"%d", "%m"}
            ]
        return fitting[0] if fitting else None

    def _dated(self, pattern: str) -> Style:
        """Choose the codes that are typed without a zero in front, by trying them on examples."""
        examples = self.survey.examples.get(self.j, [])
        times = parse_times(pa.array(examples, pa.string()), pattern).to_pylist()
        pairs = [(time, text) for time, text in zip(times, examples, strict=True) if time]
        choices = [
            (part, f"%-{part[1]}") if k % 2 else (part,)
            for k, part in enumerate(re.split("(%[dmHI])", pattern))
        ]
        spellings = map("".join, product(*choices))
        best = max(spellings, key=lambda way: sum(spell_time(t, way) == text for t, text in pairs))
        return Style("time", pattern=best)

    def _nearest_time(self) -> str:
        return max(["time", "zoned", *self.survey.patterns], key=self.counts.__getitem__)

    def _object_to_text(self) -> None:
        """Stop, or warn, if a column that is not all numbers or times seems meant to be."""
        counts, (n_words, n_numbers) = self.counts, self.survey.n_distinct[:, self.j]
        n, n_plain = counts["observed"], counts["number"] - counts["dressed"]
        mostly, time = (1 - STRAY_SHARE) * n, self._nearest_time()
        if (n_words <= STRAY_WORDS and (2 * counts["number"] > n or n_numbers > MANY_VALUES)) or (
            counts["number"] >= mostly and not counts["zero padded"]
        ):
            raise self._stray("number")
        if mostly <= counts[time] < n:
            raise self._stray(time)
        if 2 * n_plain >= n:
            word = self.survey.misfits["number"][self.j]
            advice = f"mixes numbers with words, such as {word.text!r} in row {word.row}"
        elif counts["quantity"] >= mostly and n_words > MANY_VALUES:
            word = self.survey.misfits["number"][self.j]
            advice = f"seems to hold numbers with units, such as {word.text!r}"
        elif counts[time] == n:
            ways = [mention("date_format", way) for way in self.survey.patterns if self._fits(way)]
            advice = (
                f"holds dates that may have the day or the month first (pass {' or '.join(ways)})"
            )
        elif 2 * counts["date"] >= n:
            advice = (
                f"seems to hold dates, but not all in one known form (see {mention('date_format')})"
            )
        else:
            return
        warn_caller(f"Column {self.name!r} {advice}, so it is read as text.")

    def _stray(self, kind: str, fitted: bool = False) -> InputError:
        cell = self.survey.misfits[kind].get(self.j) or self.survey.misfits["time"][self.j]
        holds = (
            "true or false" if kind == "boolean" else "numbers" if kind in ".,number" else "dates"
        )
        markers = [*filter(None, self.survey.markers[self.j]), cell.text[:40]]
        cure = f"Correct it, or make it a gap with {mention('na', markers)}"
        if self.options.listed(self.name) is not self.options.na:
            cure = "Correct it, or list it under missing in the column's rule"
        if kind in ".,":
            cure = f"Correct it: it does not read with {kind!r} as the decimal mark"
        elif cell.row == 1 and not fitted:
            cure += f", or pass {mention('skip_rows')} if it is part of the header"
        elif holds == "dates":
            cure += f", or pass {mention('date_format')}"
        if not fitted:
            cure += f". If the values are categories, pass {mention('categorical', self.name)}"
        return InputError(
            f"Column {self.name!r} {'was fitted on' if fitted else 'seems to hold'} {holds}, but "
            f"row {cell.row} (line {cell.line}) has {cell.text[:60]!r}. {cure}."
        )

    def _settle_markers(self) -> None:
        """Keep an NA that may be a value, such as Namibia's code, and doubt markers never met."""
        survey, options, kept = self.survey, self.options, []
        self.own_markers, self.markers = [], Counter[str]()
        for j, name in enumerate(survey.names):
            own, found = options.markers(name), survey.markers.get(j, Counter())
            if found["NA"] and self.styles[j].kind == "text" and options.listed(name) is None:
                among_codes = 0 < self._all["code"][j] == self._all["observed"][j]
                if survey.na_quoted[j] or (among_codes and not survey.quoted[j]):
                    own = tuple(marker for marker in own if marker != "NA")
                    del found["NA"]
                    kept.append(repr(name))
            self.own_markers.append(own)
            self.markers.update(found)
        if kept:
            warn_caller(
                f"NA is kept as a value in {', '.join(kept[:8])}{', ...' * (len(kept) > 8)}, where "
                f"it is in quotes or among two-letter codes. If it is a gap, pass "
                f"{mention('na', 'NA')}."
            )
        met = pa.array(list(self.markers), pa.string())
        for marker in options.na or ():
            if marker.strip() and not are_markers(met, [marker.strip()], options).true_count:
                warn_caller(f"{mention('na', marker)} matches no cell.")
