"""The web console: a Gradio app on the Python client. It needs the `console` extra."""
