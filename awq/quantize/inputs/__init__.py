"""The samples of models that take more than a run of text: framed texts, images, sound and an encoder's input."""
