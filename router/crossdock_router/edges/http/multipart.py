"""Reads a multipart form as a stream, so that its file never sits in memory."""

from collections.abc import AsyncIterator

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from crossdock_router.edges.http.exchange import HttpExchange
from crossdock_router.errors import invalid

_FIELD_BYTES = 64 * 1024


class Form:
    """`fields` and `filename` are complete once `file` has been read to its end."""

    def __init__(self, http: HttpExchange) -> None:
        kind, options = parse_options_header(http.headers.get("content-type", "").encode())
        if kind != b"multipart/form-data" or not options.get(b"boundary"):
            raise invalid("Send the file as multipart/form-data, with `file` and `purpose`.")
        self.fields: dict[str, str] = {}
        self.filename: str | None = None
        self._http = http
        self._boundary = options[b"boundary"]
        self._pieces: list[bytes] = []
        self._header, self._value = bytearray(), bytearray()
        self._name = ""
        self._field_bytes = 0
        self._ended = False

    async def file(self) -> AsyncIterator[bytes]:
        try:
            parser = MultipartParser(
                self._boundary,
                {
                    "on_header_field": lambda *piece: self._keep(self._header, *piece),
                    "on_header_value": lambda *piece: self._keep(self._value, *piece),
                    "on_header_end": self._header_ended,
                    "on_part_data": self._data,
                    "on_part_end": self._part_ended,
                    "on_end": self._form_ended,
                },
            )
            async for chunk in self._http.chunks():
                parser.write(chunk)
                pieces, self._pieces = self._pieces, []
                yield b"".join(pieces)
        except FormParserError as error:
            raise invalid(f"The multipart form is broken: {error}") from None
        if not self._ended:
            raise invalid("The multipart form is cut short.")
        if self.filename is None:
            raise invalid("The form has no `file`.", "file")

    def _keep(self, buffer: bytearray, data: bytes, start: int, end: int) -> None:
        self._field_bytes += end - start
        if self._field_bytes > _FIELD_BYTES:
            raise invalid("The form's other fields are too large. Name the file's field `file`.")
        buffer += data[start:end]

    def _header_ended(self) -> None:
        if self._header.lower() == b"content-disposition":
            options = parse_options_header(bytes(self._value))[1]
            self._name = options.get(b"name", b"").decode(errors="replace")
            if self._name == "file":
                if self.filename is not None:
                    raise invalid("The form has more than one `file`.", "file")
                self.filename = options.get(b"filename", b"upload").decode(errors="replace")
        self._header.clear()
        self._value.clear()

    def _data(self, data: bytes, start: int, end: int) -> None:
        if self._name == "file":
            self._pieces.append(data[start:end])
        else:
            self._keep(self._value, data, start, end)

    def _part_ended(self) -> None:
        self.fields[self._name] = self._value.decode(errors="replace")
        self._name = ""
        self._value.clear()

    def _form_ended(self) -> None:
        self._ended = True
