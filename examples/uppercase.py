"""The smallest pipeline.

duto send sample_queue "hello"
duto run examples/uppercase.py --drain
duto receive sample_transformed
"""

import duto

app = duto.Pipeline()


@app.filter("sample_queue", to="sample_transformed")
class ToUpper(duto.Filter):
    def process(self, text: str) -> str:
        return text.upper()
