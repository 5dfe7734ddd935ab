"""What a profiler hands back. It runs inside the measured process, so its modules import nothing slow."""

from types import FrameType

Frame = tuple[str, int, str]  # file, line and function
Stack = tuple[Frame, ...]  # the outermost call first
Costs = dict[Stack, float]  # of one sample, in seconds or bytes


def stack_of(frame: FrameType | None) -> Stack:
    frames = []
    while frame:
        code = frame.f_code
        frames.append((code.co_filename, frame.f_lineno or code.co_firstlineno, code.co_name))
        frame = frame.f_back
    return tuple(reversed(frames))
