"""RDMA formats, captures and their analysis. Bytes only: no sockets, clocks or tasks."""

from wire import build  # noqa: F401 (it must come before any module that may be compiled)
