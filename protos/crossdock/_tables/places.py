"""Files by a path, a pattern or a bucket's URL. Buckets use this process's own credentials."""

import contextlib
import fnmatch
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_URL = re.compile(r"((?:s3|gs)://[^/]+)/(.+)")
_RANGE_BYTES = 8 << 20
_WILDCARD = re.compile(r"[*?\[]")


def is_url(place: str) -> bool:
    return place.startswith(("s3://", "gs://"))


def local_files(place: str, scratch: Path) -> dict[str, Path]:
    """Each file by its name, in the order of names. Those in a bucket are downloaded."""
    if is_url(place):
        found = dict(_downloads(place, scratch))
    elif Path(place).exists() or not _WILDCARD.search(place):
        found = {place: Path(place)}
    else:
        names = sorted(glob.glob(place, recursive=True))  # noqa: PTH207 - it may be absolute
        # Excel keeps a lock file beside a workbook that is open.
        found = {n: p for n in names if (p := Path(n)).is_file() and not p.name.startswith("~$")}
    if not found:
        raise FileNotFoundError(2, "No file matches", place)
    return found


def upload(path: Path, url: str) -> None:
    with _bucket(url) as (store, _, key):
        store.put(key, path)


def check_writable(url: str) -> None:
    """Raises if the URL is unwritable, as far as can be told without writing to it."""
    with _bucket(url) as (store, _, key), contextlib.suppress(FileNotFoundError):
        store.head(key)


def _downloads(url: str, scratch: Path) -> Iterator[tuple[str, Path]]:
    with _bucket(url) as (store, bucket, key):
        keys = [key]
        if _WILDCARD.search(key):
            folder = _WILDCARD.split(key)[0].rpartition("/")[0]
            listed = (entry["path"] for page in store.list(folder or None) for entry in page)
            keys = sorted(each for each in listed if fnmatch.fnmatchcase(each, key))
        for number, each in enumerate(keys):
            with (scratch / f"download-{number}").open("wb") as file:
                size = store.head(each)["size"]
                # In ranges, because obstore gives each request 30 s.
                for start in range(0, size, _RANGE_BYTES):
                    file.write(
                        store.get_range(each, start=start, end=min(size, start + _RANGE_BYTES))
                    )
            yield f"{bucket}/{each}", Path(file.name)


@contextlib.contextmanager
def _bucket(url: str) -> Iterator[tuple[Any, str, str]]:
    from obstore.exceptions import BaseError
    from obstore.store import from_url

    found = _URL.fullmatch(url)
    if not found or "@" in found[1]:
        raise ValueError(
            "A bucket's URL is s3://BUCKET/KEY or gs://BUCKET/KEY, with no credentials."
        )
    try:
        login = _aws_login(url) if url.startswith("s3:") else None
        yield from_url(found[1], credential_provider=login), found[1], found[2]
    except FileNotFoundError:
        raise FileNotFoundError(2, "No such object", url) from None
    except BaseError as error:
        raise OSError(5, str(error).partition("\n")[0][:300], url) from None


def _aws_login(url: str) -> Any:
    """AWS credentials from boto3, since obstore reads no profile and no single sign-on."""
    try:
        import boto3
        from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
        from obstore.auth.boto3 import Boto3CredentialProvider
    except ModuleNotFoundError:
        raise ValueError("s3:// needs boto3: pip install 'crossdock[tables]'") from None
    try:
        session = boto3.Session(region_name=os.environ.get("AWS_REGION"))
        if session.get_credentials() is None:
            raise NoCredentialsError
        login = Boto3CredentialProvider(session)
        login()  # an expired sign-on shows here, in boto3's words
    except (BotoCoreError, ClientError) as error:
        raise OSError(13, str(error), url) from None
    return login
