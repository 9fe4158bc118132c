"""Attention as tile programs: an online softmax over the keys that a tile of queries can see.

Scores are in base 2. The backward pass finds them again from each row's log-sum-exp, once for the gradient of q
and once for those of k and v, so that no two workers add to the same element.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import ceil, e, inf, log2
from typing import Any

from tilewright.dtypes import DType
from tilewright.kernels.masks import BLOCK, Band, Interval, band_bounds, runs_seen, within_runs
from tilewright.kernels.products import quantized_rows
from tilewright.tile.lang import functions as tl
from tilewright.tile.lang.values import TensorRef, TileRange, TileValue

LOG2_E = log2(e)
LOWEST = -3.4028234663852886e38  # as a row's maximum before it has seen a key, it gives no NaN
WIDEST = 256  # of one product's result
_ALIGNMENT = 16  # of a loop's start, so that TMA can fetch masks and vectors
_PIECE = 64
_HUGE = 2.0**28


@dataclass(frozen=True)
class Form:
    """What shapes the programs, beyond their tensors."""

    left: int | None
    right: int | None
    top_left: bool
    keys: int
    is_packed: bool  # the heads that share their keys share a tile too, as a decoding step needs
    scale: float
    softcap: float | None
    scales_late: bool  # scores stay raw until their exponential, which then takes one FMA
    mask_has_rows: bool
    mask_has_heads: bool  # among those that are packed
    is_additive: bool  # such a mask may swallow the logarithm of a row's sum, which is then kept apart
    has_whole_tiles: bool  # the machine computes past a tile's edge, and has to mask that
    has_wide_tiles: bool  # they lie in a cache, where rows of any width fit


class Scores:
    """How products become weights."""

    def __init__(self, form: Form) -> None:
        self.form, scale = form, form.scale * LOG2_E if form.scales_late else form.scale
        self.scale, self.softcap = tl.parameter(scale), tl.parameter(form.softcap or 1)
        self.coarse = tl.parameter(2.0 ** ceil(log2(scale)) if form.scales_late else 1)

    def of(self, products: TileValue) -> TileValue:
        if self.form.softcap:
            return self.softcap * tl.tanh(products * (self.scale / self.softcap))
        return products if self.form.scales_late else products * self.scale

    def _factor(self, scaled: TileValue) -> TileValue:
        """An FMA would turn the rounding of a huge maximum into an overflow, unless the scale is a power of two.

        Weights are then 0 or 1 by any scale.
        """
        return tl.where(abs(scaled) < _HUGE, self.scale, self.coarse)

    def top(self, scores: TileValue) -> TileValue:
        highest = scores.max(1, keepdims=True)
        return highest * self._factor(highest * self.scale) if self.form.scales_late else highest

    def weights(self, scores: TileValue, top: TileValue) -> TileValue:
        return tl.exp2(scores * self._factor(top) - top) if self.form.scales_late else self.exp(scores - top)

    def exp(self, difference: TileValue) -> TileValue:
        """Unscaled scores are in natural units, where a mask of the lowest finite float does not overflow."""
        return tl.exp2(difference) if self.form.scales_late else tl.exp(difference)

    def log(self, total: TileValue) -> TileValue:
        return tl.log(total) * LOG2_E if self.form.scales_late else tl.log(total)


def _aligned(low: Any, high: Any, **promises: Any) -> tl.LoopRange:
    return replace(tl.tiles(low // _ALIGNMENT * _ALIGNMENT, high), **promises)


def _skipping_hole(loop: tl.LoopRange, hole: Interval | None) -> Iterator[TileRange]:
    """The tiles that would start in the hole move past it. The mainloop stays one, so its pipeline never drains."""
    if hole:
        size = tl.tile_size("keys")
        pause = loop.start + (tl.maximum(hole[0] - loop.start, 0) + size - 1) // size * size
        gap = tl.maximum(hole[1] // _ALIGNMENT * _ALIGNMENT - pause, 0)
        loop = replace(loop, stop=tl.maximum(loop.stop - gap, tl.minimum(loop.stop, pause)))
    for keys in loop:
        yield keys + tl.where(keys.start < pause, 0, gap) if hole else keys


class Sequence:
    """One sequence of the batch: its count of keys, and which of them each query sees."""

    def __init__(self, form: Form, batch: TileValue, queries: int, given: dict[str, TensorRef]) -> None:
        self.form, self.batch, self.queries, self.given = form, batch, queries, given
        self.length: Any = form.keys
        if "lengths" in given:
            self.length = tl.minimum(tl.maximum(given["lengths"][batch], 0), form.keys)
        self.diagonal = 0 if form.top_left else self.length - queries
        # Dense keys and values are zero past their end, so one mask does for the edge. A cache may hold anything there.
        # A run of keys must not reach into the next.
        self.overruns = form.has_whole_tiles and given.keys().isdisjoint(("lengths", "pages", "key_runs"))

    def keys_seen(self, head: TileValue, first: Any, stop: Any, heads: int = 1) -> Iterator[TileRange]:
        """A loop over those that the queries from `first` to `stop` see, in so many heads."""
        low: Any = 0
        form, high = self.form, self.length
        if form.left is not None:
            low = tl.maximum(first + (self.diagonal - form.left), 0)
        if form.right is not None:
            high = tl.minimum(stop + (self.diagonal + form.right), high)
        band = Band(self.batch, head, (first, stop) if form.mask_has_rows else None, heads)
        if (runs := self.given.get("key_runs")) is not None:
            for share in _aligned(*within_runs(runs, band, low, high, form.keys), size=BLOCK, stretches=True):
                for run in runs_seen(runs, band, share.start, share.stop, form.keys):
                    for keys in _aligned(*run, grain=BLOCK):  # noqa: UP028, since the variable names the loop
                        yield keys
            return
        hole = None
        if (bounds := self.given.get("bounds")) is not None:
            (lowest, highest), hole = band_bounds(bounds, band, form.keys)
            low, high = tl.maximum(lowest, low), tl.minimum(highest, high)
        yield from _skipping_hole(_aligned(low, high, overruns=self.overruns), hole)

    def queries_seeing(self, head: TileValue, keys: TileRange) -> Iterable[tl.LoopRange]:
        low: Any = 0
        high: Any = self.queries
        form = self.form
        if form.right is not None:
            low = tl.maximum(keys.start - (self.diagonal + form.right), 0)
        if form.left is not None:
            high = tl.minimum(keys.stop - (self.diagonal - form.left), high)
        if (runs := self.given.get("query_runs")) is not None:
            found = runs_seen(runs, Band(self.batch, head, (keys.start, keys.stop)), low, high, self.queries)
            return (_aligned(*run, grain=BLOCK) for run in found)
        return [_aligned(low, high, overruns=True)]  # past the last query, the output's gradient is zero

    def cached(self, tensor: TensorRef, head: TileValue, keys: TileRange, columns: Any = slice(None)) -> TileValue:
        """Keys or values."""
        if (pages := self.given.get("pages")) is None:
            return tensor[self.batch, head, keys, columns]
        return tensor[pages[self.batch, keys.index // tensor.shape[2]], head, keys.index % tensor.shape[2], columns]

    def mask(self, head: TileValue, queries: Any, keys: TileRange) -> TileValue | None:
        if (mask := self.given.get("mask")) is None:
            return None
        return (
            mask[self.batch, head, queries, keys]
            if self.form.mask_has_rows
            else mask[self.batch, head, 0, keys][None, :]
        )

    def hidden(self, scores: TileValue, query: Any, key: TileValue, mask: TileValue | None) -> TileValue:
        """With −∞ for those that are not seen. `query` and `key` are their positions."""
        if mask is not None:
            scores = tl.where(mask, scores, -inf) if mask.dtype is DType.bool else scores + mask
        if self.form.left is not None:
            scores = tl.where(key >= query + (self.diagonal - self.form.left), scores, -inf)
        if self.form.right is not None:
            scores = tl.where(key <= query + (self.diagonal + self.form.right), scores, -inf)
        return scores

    def ended(self, scores: TileValue, keys: TileRange) -> TileValue:
        """With −∞ for the keys past the end, if nothing else hides them."""
        is_exposed = self.overruns and (self.form.right != 0 or self.form.top_left)
        return tl.where(keys.index < self.length, scores, -inf) if is_exposed else scores


def _parts(form: Form, width: int, widest: int = WIDEST) -> list[Any]:
    """A parallel axis for results that are too wide for a worker's registers."""
    return [tl.tiles(width, size=widest)] if width > widest and not form.has_wide_tiles else []


def _part(parts: list[TileRange], width: int) -> TileRange:
    return parts[0] if parts else tl.span(width)


class Rows:
    """The rows of a tensor that a worker keeps, to multiply by others. Wide ones are fetched again, piece by piece."""

    def __init__(self, form: Form, tensor: TensorRef, index: tuple[Any, ...], most_bytes: int) -> None:
        self.tensor, self.index, self.width = tensor, index, tensor.shape[3]
        fits = form.has_wide_tiles or self.width * tensor.dtype.itemsize <= most_bytes
        self.whole = tensor[index] if fits else None

    def times(self, other: Callable[[Any], TileValue], shape: tuple[TileRange, TileRange]) -> TileValue:
        """By the transpose of the rows that `other` loads, given their columns."""
        if self.whole is not None:
            return self.whole @ other(slice(None)).T
        products = tl.zeros(shape)
        for columns in tl.tiles(self.width, size=_PIECE):
            products += self.tensor[(*self.index, columns)] @ other(columns).T
        return products


def _loader(tensor: TensorRef, *index: Any) -> Callable[[Any], TileValue]:
    return lambda columns: tensor[(*index, columns)]


def attention(q: TensorRef, k: TensorRef, v: TensorRef, out: TensorRef, form: Form, **given: TensorRef) -> None:
    (batches, heads, length, _), rule, width = q.shape, Scores(form), v.shape[3]
    group = heads // k.shape[1]
    tasks = (k.shape[1], tl.tiles(group * length)) if form.is_packed else (heads, tl.tiles(length))
    for batch, task, rows, *parts in tl.parallel(batches, *tasks, *_parts(form, width)):
        if not form.is_packed:
            shared, head, queries, position = task // group, task, rows, rows.index[:, None]
        elif length == 1:
            shared, head, queries, position = task, rows + task * group, 0, 0
        else:
            shared, head, queries = task, task * group + rows.index % group, rows.index // group
            position = queries[:, None]
        first_head, first, stop = (task * group, 0, length) if form.is_packed else (head, rows.start, rows.stop)
        sequence, part, query = (
            Sequence(form, batch, length, given),
            _part(parts, width),
            Rows(form, q, (batch, head, queries), 1024),
        )
        top, total, acc = tl.full((rows, 1), LOWEST), tl.zeros((rows, 1)), tl.zeros((rows, part))
        for keys in sequence.keys_seen(first_head, first, stop, group if form.mask_has_heads else 1):
            mask = sequence.mask(head if form.mask_has_rows else first_head, queries, keys)
            scores = rule.of(query.times(partial(sequence.cached, k, shared, keys), (rows, keys)))
            scores = sequence.ended(sequence.hidden(scores, position, keys.index, mask), keys)
            new_top = tl.maximum(top, rule.top(scores))
            weights, shrink = rule.weights(scores, new_top), rule.exp(top - new_top)
            total = total * shrink + weights.sum(1, keepdims=True)
            acc = acc * shrink + weights.astype(v.dtype) @ sequence.cached(v, shared, keys, part)
            top = new_top

        def combine(earlier: Any, later: Any) -> tuple[TileValue, ...]:
            highest = tl.maximum(earlier[0], later[0])
            x, y = (rule.exp(each[0] - highest) for each in (earlier, later))
            return highest, earlier[1] * x + later[1] * y, earlier[2] * x + later[2] * y

        top, total, acc = tl.merge(combine, top, total, acc)
        result = acc * tl.where(total == 0, 0, 1 / total)
        if (out_scale := given.get("out_scale")) is not None:
            result, out_scale[batch, head, queries] = quantized_rows(result, out.dtype)
        out[batch, head, queries, part] = result
        if (logsumexp := given.get("logsumexp")) is not None:
            once = tl.where(part.start == 0, batch, -1) if parts else batch
            whole = top if form.is_additive else top + rule.log(total)
            logsumexp[once, head, queries] = tl.where(total == 0, inf, whole).sum(1)
            if form.is_additive:
                logsumexp[once, head + heads, queries] = tl.where(total == 0, 0, 1 / total).sum(1)


def _score_gradients(rule: Scores, scores: TileValue, weights: TileValue, d_weights: TileValue) -> TileValue:
    """Before the scale. `d_weights` has had each row's weighted mean taken off."""
    return weights * d_weights * (1 - (scores / rule.softcap) ** 2) if rule.form.softcap else weights * d_weights


def row_statistics(out: TensorRef, logsumexp: TensorRef, d_out: TensorRef, tops: TensorRef, means: TensorRef) -> None:
    """The weighted mean of each row's weight gradients, and its log-sum-exp again, both on a pitch that suits TMA."""
    for batch, head, rows in tl.parallel(*out.shape[:2], tl.tiles(out.shape[2])):
        means[batch, head, rows] = (out[batch, head, rows] * d_out[batch, head, rows]).sum(1)
        for own in (head, head + out.shape[1]) if logsumexp.shape[1] > out.shape[1] else (head,):
            tops[batch, own, rows] = logsumexp[batch, own, rows][:, None].sum(1)


def attention_dq(
    q: TensorRef, k: TensorRef, v: TensorRef, d_out: TensorRef, d_q: TensorRef, form: Form, **given: TensorRef
) -> None:
    (batches, heads, length, width), rule = q.shape, Scores(form)
    for batch, head, rows, *parts in tl.parallel(batches, heads, tl.tiles(length), *_parts(form, width)):
        sequence, shared = Sequence(form, batch, length, given), head // (heads // k.shape[1])
        query, gradient = (Rows(form, tensor, (batch, head, rows), 512) for tensor in (q, d_out))
        top, mean = (given[name][batch, head, rows][:, None] for name in ("tops", "means"))
        share = given["tops"][batch, head + heads, rows][:, None] if form.is_additive else None
        acc = tl.zeros((rows, part := _part(parts, width)))
        for keys in sequence.keys_seen(head, rows.start, rows.stop):
            products = query.times(_loader(k, batch, shared, keys), (rows, keys))
            d_weights, scores = gradient.times(_loader(v, batch, shared, keys), (rows, keys)), rule.of(products)
            seen = sequence.hidden(scores, rows.index[:, None], keys.index, sequence.mask(head, rows, keys))
            d_scores = _score_gradients(rule, scores, rule.weights(sequence.ended(seen, keys), top), d_weights - mean)
            acc += d_scores.astype(k.dtype) @ k[batch, shared, keys, part]
        d_q[batch, head, rows, part] = (acc if share is None else acc * share) * tl.parameter(form.scale)


def attention_dkv(
    q: TensorRef,
    k: TensorRef,
    v: TensorRef,
    d_out: TensorRef,
    d_k: TensorRef,
    d_v: TensorRef,
    form: Form,
    **given: TensorRef,
) -> None:
    """Scores are transposed here, so that they stay in registers for both products."""
    (batches, heads, length, _), rule, group = k.shape, Scores(form), q.shape[1] // k.shape[1]
    widths = _parts(form, max(k.shape[3], v.shape[3]), WIDEST // 2)
    for batch, shared, keys, *parts in tl.parallel(batches, heads, tl.tiles(length), *widths):
        sequence = Sequence(form, batch, q.shape[2], given)
        key, value = (Rows(form, tensor, (batch, shared, keys), 512) for tensor in (k, v))
        key_part, value_part = _part(parts, k.shape[3]), _part(parts, v.shape[3])
        key_acc, value_acc = tl.zeros((keys, key_part)), tl.zeros((keys, value_part))
        for head in tl.range(shared * group, (shared + 1) * group):
            for run in sequence.queries_seeing(head, keys):
                for rows in run:
                    top, mean = (given[name][batch, head, rows] for name in ("tops", "means"))
                    products = key.times(_loader(q, batch, head, rows), (keys, rows))
                    d_weights, scores = value.times(_loader(d_out, batch, head, rows), (keys, rows)), rule.of(products)
                    mask = sequence.mask(head, rows, keys)
                    seen = sequence.hidden(scores, rows.index, keys.index[:, None], None if mask is None else mask.T)
                    weights = rule.weights(seen, top)
                    if form.is_additive:
                        weights *= given["tops"][batch, head + q.shape[1], rows]
                    d_scores = _score_gradients(rule, scores, weights, d_weights - mean)
                    value_acc += weights.astype(v.dtype) @ d_out[batch, head, rows, value_part]
                    key_acc += d_scores.astype(q.dtype) @ q[batch, head, rows, key_part]
        if "lengths" in given:  # whatever lies past a length may be NaN
            is_live = keys.index[:, None] < sequence.length
            key_acc, value_acc = tl.where(is_live, key_acc, 0), tl.where(is_live, value_acc, 0)
        d_k[batch, shared, keys, key_part] = key_acc * tl.parameter(form.scale)
        d_v[batch, shared, keys, value_part] = value_acc
