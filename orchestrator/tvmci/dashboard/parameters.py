"""The parameters that FastAPI fills in for a view, and the paging of a view's rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Path, Query, Request
from pydantic import Field

from tvmci.cluster.client import HeadClient
from tvmci.store.database import Database

MAX_CSV_ROWS = 1_000_000
MAX_PAGE_SIZE = 1_000
_MAX_TEXT_LENGTH = 500

# Annotates a response's field that only its template needs, which keeps it out of the JSON.
TEMPLATE_ONLY = Field(exclude=True)


@dataclass(frozen=True)
class Services:
    """What the views of one app share. `token` allows marking alerts, and `head` has the live workers."""

    database: Database
    token: str
    head: HeadClient | None


@dataclass(frozen=True, kw_only=True)
class Page[T]:
    """Part of a list. `next` and `previous` are the URLs of the neighbouring pages."""

    items: list[T]
    total: int
    offset: int
    next: str | None
    previous: str | None


class PageRequest:
    """The part of a list that a request asks for. A CSV file has all the rows."""

    def __init__(
        self,
        request: Request,
        limit: Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)] = 100,
        offset: Annotated[int, Query(ge=0, le=10**9)] = 0,
    ) -> None:
        self._request = request
        self.limit = MAX_CSV_ROWS if is_csv_request(request) else limit
        self.offset = 0 if is_csv_request(request) else offset

    def create_page[T](self, items: list[T], total_count: int) -> Page[T]:
        """Wrap `items`, which are the requested part of `total_count`."""
        next_url = None
        if self.offset + self.limit < total_count:
            next_url = change_query(self._request, offset=self.offset + self.limit)
        previous_url = None
        if self.offset:
            previous_url = change_query(self._request, offset=max(self.offset - self.limit, 0))
        return Page(items=items, total=total_count, offset=self.offset, next=next_url, previous=previous_url)

    def select_items[T](self, all_items: Sequence[T]) -> list[T]:
        """Return the requested part of `all_items`."""
        return list(all_items[self.offset : self.offset + self.limit])

    def select_page[T](self, all_items: Sequence[T]) -> Page[T]:
        """Return the requested part of `all_items` as a page."""
        return self.create_page(self.select_items(all_items), len(all_items))

    def convert_page[T, R](self, all_items: Sequence[T], convert: Callable[[T], R]) -> Page[R]:
        """Like `select_page`, applying `convert` to only the items of the page."""
        return self.create_page([convert(item) for item in self.select_items(all_items)], len(all_items))


def is_csv_request(request: Request) -> bool:
    return request.url.path.endswith(".csv")


def change_query(request: Request, **parameters: object) -> str:
    """Return the path and query of `request`, with `parameters` set."""
    return f"{request.url.path}?{request.url.include_query_params(**parameters).query}"


def _get_services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


def _get_database(request: Request) -> Database:
    return _get_services(request).database


ServicesParameter = Annotated[Services, Depends(_get_services)]
DatabaseParameter = Annotated[Database, Depends(_get_database)]
PageParameter = Annotated[PageRequest, Depends()]
TextParameter = Annotated[str, Query(max_length=_MAX_TEXT_LENGTH)]
SearchParameter = Annotated[str, Query(alias="q", max_length=_MAX_TEXT_LENGTH)]
RunNameParameter = Annotated[str, Path(alias="run")]
