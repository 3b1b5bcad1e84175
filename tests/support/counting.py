"""Counts the router's bytecodes and JSON operations, which do not depend on the machine's load."""

import sys

_OURS = ("/crossdock_router/", "/crossdock_policies/", "/crossdock_backends/")
# Work that the clock starts, and not a request.
_PERIODIC = {"loop", "_keep_probing", "_probe"}
_JSON_NAMES = {"decode", "decode_lines", "encode", "convert", "loads", "dumps"}


class Counts:
    """Counts while it is entered. Code outside the product, such as a fake engine, is left out.

    So is periodic work, apart from the function `always`, and so are the paths in `idle`.
    """

    def __init__(self, always, idle=()):
        self._idle = idle
        self._always, self._interrupted = always.__code__, None
        self.bytecodes = 0
        self.json_operations = 0
        self._periodic = None

    def __enter__(self):
        sys.settrace(self._enter_frame)
        sys.setprofile(self._see_call)
        return self

    def __exit__(self, *exception):
        sys.setprofile(None)
        sys.settrace(None)

    def _is_counted(self, frame):
        path = frame.f_code.co_filename
        is_ours = self._periodic is None and any(name in path for name in _OURS)
        return is_ours and not any(name in path for name in self._idle)

    def _enter_frame(self, frame, event, argument):
        if frame.f_code is self._always:
            self._interrupted, self._periodic = self._periodic, None
        if not self._is_counted(frame):
            return None
        if frame.f_code.co_name in _PERIODIC:
            self._periodic = frame
            return None
        frame.f_trace_opcodes, frame.f_trace_lines = True, False
        return self._step

    def _step(self, frame, event, argument):
        self.bytecodes += event == "opcode"
        return self._step

    def _see_call(self, frame, event, function):
        if event == "return" and frame is self._periodic:
            self._periodic = None
        elif event == "return" and frame.f_code is self._always:
            self._periodic = self._interrupted
        elif event == "c_call" and function.__name__ in _JSON_NAMES and self._is_counted(frame):
            self.json_operations += not isinstance(function.__self__, str | bytes)
