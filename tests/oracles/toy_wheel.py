"""Builds a small wheel: `toy_wheel.py FOLDER NAME VERSION CODE`.

It has the module NAME, a launcher and a script.
"""

import base64
import hashlib
import sys
import zipfile
from pathlib import Path

folder, name, version, code = sys.argv[1:]
info = f"{name}-{version}.dist-info"
files = {
    f"{name}/__init__.py": f"{code}\ndef main():\n    print(N)\n",
    f"{name}-{version}.data/scripts/{name}-script": f"#!python\nimport {name}\n",
    f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
    f"{info}/WHEEL": "Wheel-Version: 1.0\nGenerator: test\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
}
record = ""
for path, text in files.items():
    digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
    record += f"{path},sha256={digest},{len(text)}\n"
files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n"

Path(folder).mkdir(exist_ok=True)
with zipfile.ZipFile(f"{folder}/{name}-{version}-py3-none-any.whl", "w") as wheel:
    for path, text in files.items():
        wheel.writestr(path, text)
