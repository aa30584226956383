"""Checks that the file in the first argument is an OpenAPI 3.1 document whose references all resolve."""

import json
import re
import sys
from pathlib import Path

from openapi_spec_validator import OpenAPIV31SpecValidator


def main(path: str) -> None:
    source = Path(path).read_text()
    document = json.loads(source)
    OpenAPIV31SpecValidator(document).validate()
    for reference in re.findall(r'"\$ref":"#/([^"]+)"', source):
        _, section, name = reference.split("/")
        assert name in document["components"][section], reference
    create = document["paths"]["/v1/vms"]["post"]
    assert "CreateRequest" in json.dumps(create["requestBody"])
    assert "expires_at" in document["components"]["schemas"]["Vm"]["properties"]


if __name__ == "__main__":
    main(*sys.argv[1:])
