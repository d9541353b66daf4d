"""Metadata with every kind of value that lorapod would change or refuse in another param."""

MARK = "customer-4f9c"
METADATA = {
    "customer": MARK,
    "id": "007",
    "name": 12,
    "steps": 2.0,
    "path": "/etc/passwd",
    "ctrl_img": "C:\temp\new",
    "url": f"https://me@app.example/a.jpg?X-Amz-Credential=AKIA{'A' * 16}%2F2026&X-Amz-Signature=1",
    "more": [{"url": None, "paid": False}, "“é”"],
}
