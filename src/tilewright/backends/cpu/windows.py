"""A convolution's geometry as its kernels see it, and the copy that makes its images channels-last."""

from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Generic, NamedTuple, TypeVar

from tilewright.backends.cpu.arguments import Form, new_task, unpack
from tilewright.backends.cpu.launch import LINE_BYTES, WORKSPACE, Job, JobOperand
from tilewright.backends.cpu.memory import STORAGE
from tilewright.backends.cpu.packing import pack
from tilewright.backends.cpu.prepack import packed_filters, prepack_launch
from tilewright.backends.cpu.schedule import C, CpuSchedule, shared_among
from tilewright.dtypes import accumulator
from tilewright.ops.conv import CHANNELS_LAST, Conv
from tilewright.ops.tensor import Tensor, round_up
from tilewright.planning.schedule import require

T = TypeVar("T")


class WindowAxis(NamedTuple, Generic[T]):
    """The height or the width. A tap at an output position reads position · stride + tap · dilation − before."""

    extent: T
    positions: T
    taps: T
    stride: T
    dilation: T
    before: T


AXIS_WORDS = len(WindowAxis._fields)


def axes_of(problem: Conv) -> list[WindowAxis[int]]:
    extents = zip(problem.a.shape[2:], problem.out.shape[2:], problem.b.shape[2:], strict=True)
    return [
        WindowAxis(*extent, window.stride, window.dilation, window.before)
        for extent, window in zip(extents, (problem.vertical, problem.horizontal), strict=True)
    ]


@dataclass(frozen=True)
class WindowSchedule(CpuSchedule[Conv, C]):
    """Kernels see tensors as (N, H, W, C), and need the channels of the images dense."""

    def __post_init__(self) -> None:
        super().__post_init__()
        filters, groups = self.problem.b, self.problem.groups
        require(
            not filters.panel or filters.strides == packed_filters(filters, groups, self.machine)[0].strides,
            f"w was prepacked for other groups or another machine; use prepack(w, groups={groups})",
        )

    @property
    def joins_columns(self) -> bool:
        """Whether a row of the filter is read as one run of memory, which needs the padding written out."""
        return False

    @property
    def repeats(self) -> int:
        """How many times the copy of the images holds each group's channels."""
        return 1

    @property
    def copies_images(self) -> bool:
        return self.repeats > 1 or not self.problem.a.is_contiguous_along(1)

    @cached_property
    def margins(self) -> tuple[int, int]:
        window = self.problem.horizontal
        return (window.before, window.after) if self.joins_columns else (0, 0)

    @cached_property
    def images(self) -> JobOperand:
        given = self.problem.a.permuted(*CHANNELS_LAST)
        if not self.copies_images:
            return JobOperand(given, 0)
        count, height, width, channels = given.shape
        width, channels = width + sum(self.margins), channels * self.repeats
        # Pixels are written as whole vectors. Where one holds all channels, the next pixel overwrites its excess.
        pixel = channels if channels <= self.lanes else round_up(channels, self.lanes)
        row = round_up(width * pixel, self.lanes) + self.lanes
        return JobOperand(
            Tensor(self.factors, (count, height, width, channels), (height * row, row, pixel, 1)), WORKSPACE
        )

    @property
    def copies_filters(self) -> bool:
        """Whether all the filters are prepacked first, on every call."""
        return False

    @cached_property
    def filters(self) -> JobOperand:
        if not self.copies_filters:
            return self.given[1]
        offset = round_up(self.images.tensor.ends[1] + LINE_BYTES, LINE_BYTES) * self.copies_images
        return JobOperand(packed_filters(self.problem.b, self.problem.groups, self.machine)[0], WORKSPACE, offset)

    @property
    def copies(self) -> list[Job]:
        """The launches that come before the convolution."""
        launches = [self._image_copy()] if self.copies_images else []
        if self.copies_filters:
            launches.append(prepack_launch(self.given[1], self.filters, self.problem.groups, self.machine, 1))
        return launches

    @cached_property
    def outputs(self) -> list[JobOperand]:
        return [JobOperand(tensor.permuted(*CHANNELS_LAST), slot) for tensor, slot, _ in self.given[2:]]

    @cached_property
    def axes(self) -> list[WindowAxis[int]]:
        vertical, horizontal = axes_of(self.problem)
        if self.joins_columns:
            horizontal = horizontal._replace(extent=horizontal.extent + sum(self.margins), taps=1, before=0)
        return [vertical, horizontal]

    def _image_copy(self) -> Job:
        given, copy, threads = self.problem.a.permuted(*CHANNELS_LAST), self.images.tensor, self.choices.threads
        count, height, width, channels = given.shape
        seconds = 3 * copy.distinct_bytes / self.bandwidth + 4 * count * height * width / self.machine.clock_hz
        source, rest, detail = _copy_source, self.margins, ", with its side padding" if self.joins_columns else ""
        if self.repeats > 1:
            source, rest = _repeating_source, (self.problem.b.shape[1], self.repeats)
            detail = f", with each group {self.repeats} times"
        return Job(
            "images",
            f"copy x to channels-last {copy.dtype}{detail}",
            partial(source, Form.of(given), Form.of(copy), self.lanes),
            [JobOperand(given, 0), self.images],
            [height, width, channels, *rest],
            count * height,
            threads,
            shared_among(self.machine, count * height, threads, {"packing": seconds}),
        )


@cache
def _copy_source(given: Form, copy: Form, lanes: int) -> str:
    """A task copies one row of one image, from left to right."""
    with new_task("images") as f:
        block, task = f.arguments[:2]
        (source, target), _, (height, width, channels, before, after) = unpack(block, [given, copy], 0, 5)
        start, pitch = (task // height, task % height, f.constant(0), f.constant(0)), target.strides[2]
        row, zeros = target.at(*start), f.constant(0, STORAGE[accumulator(copy.dtype)], lanes)
        with f.loop(0, before * pitch, lanes) as offset:
            (row + offset).store(zeros)
        strides, shape = (source.strides[2], source.strides[3]), (width, channels)
        if given.strides[3] == 1:  # dense pixels go as one long row
            is_dense = channels.compare("==", strides[0]) & channels.compare("==", pitch)
            shape = (is_dense.select(width.at_most(1), width), is_dense.select(width * channels, channels))
        pack(source.at(*start), strides, shape, row + before * pitch, pitch, lanes)
        with f.loop(0, after * pitch, lanes) as offset:
            (row + (before + width) * pitch + offset).store(zeros)
    return f.source


@cache
def _repeating_source(given: Form, copy: Form, lanes: int) -> str:
    """The same, with each `group` of channels so many times over."""
    with new_task("images") as f:
        block, task = f.arguments[:2]
        (source, target), _, (height, width, channels, group, repeats) = unpack(block, [given, copy], 0, 5)
        row, zero = (task // height, task % height), f.constant(0)
        with f.loop(0, channels * repeats, lanes) as first:
            wanted = f.lane_numbers(lanes) + first
            offsets = (wanted // (group * repeats) * group + wanted % group).at_most(channels - 1) * source.strides[3]
            with f.loop(0, width) as x:
                target.at(*row, x, first).store(source.at(*row, x, zero).gather(accumulator(copy.dtype), offsets))
    return f.source
