"""A region keeps the pages that it was registered with, whatever its program maps there later."""
