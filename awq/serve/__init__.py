"""`awq serve`: OpenAI's API over the engine.

There are two processes, so that neither waits for the other's hold on Python. One has the model (`worker`), and the
other the HTTP and all that is text (`app`); `link` joins them. A request passes `guard`, is read by `protocol`, and
becomes the engine's in `prepare`. Its tokens become text in `choice`, and OpenAI's objects in `replies`.
"""
