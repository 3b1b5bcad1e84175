"""The two kinds of failure that a worker explains to a person."""


class WorkerError(Exception):
    """A failure that stops the worker. Its message is complete without a traceback."""


class RequestError(Exception):
    """The refusal or failure of one request."""

    def __init__(
        self, message: str, *, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.status = status

    def body(self) -> dict[str, object]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }
