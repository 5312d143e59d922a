"""The rules that take each kind of object apart, and the functions that rebuild it in another process."""
