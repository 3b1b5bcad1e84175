"""The one exception that the clients raise for a failed call."""

import grpc


class CrossdockError(Exception):
    """A failed call.

    `status` is gRPC's code, and `code` is the router's own, such as "model_not_found".
    """

    def __init__(
        self,
        message: str,
        status: grpc.StatusCode = grpc.StatusCode.UNKNOWN,
        code: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.retry_after = retry_after

    @property
    def unreachable(self) -> bool:
        """True when no router answered."""
        return self.status is grpc.StatusCode.UNAVAILABLE and self.code is None
