"""Where a buffer lies. This cannot be compiled, since it takes a ctypes buffer's address."""

import ctypes


def address_of(view: memoryview) -> int:
    if view and not view.readonly:  # the quicker way
        return ctypes.addressof(ctypes.c_char.from_buffer(view))
    # A view does not tell where it starts, but a Py_buffer begins with that.
    py_buffer = (ctypes.c_size_t * 16)()
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(view), py_buffer, 0)
    address: int = py_buffer[0]
    ctypes.pythonapi.PyBuffer_Release(py_buffer)
    return address
