"""What tests of all kinds share: waiting, a real kernel, a real browser, and an env whose steps can be checked."""
