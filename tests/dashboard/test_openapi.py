"""Schemathesis sends requests that it generates from the OpenAPI document."""

import os

import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

from tests.dashboard.conftest import MARKUP

CHECKS = [not_a_server_error, status_code_conformance, response_schema_conformance]


def check_operation(operation):
    known_ids = {"job": "flow"} | dict.fromkeys(("entity", "scene", "origin"), MARKUP)
    known_parameters = {item.name: known_ids[item.name] for item in operation.path_parameters}
    assert (
        operation.Case(path_parameters=known_parameters).call_and_validate(checks=CHECKS).status_code == 200
    )

    @settings(max_examples=int(os.environ.get("API_EXAMPLE_COUNT", 8)))
    @given(
        st.one_of(operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode),
        st.booleans(),
    )
    def check_case(case, has_known_ids):
        if has_known_ids:  # Random ids are unknown, so they never reach the query's parameters.
            case.path_parameters = dict(known_parameters)
        case.call_and_validate(checks=CHECKS)

    check_case()


def test_generated_requests_get_documented_responses(dashboard):
    schema = schemathesis.openapi.from_url(f"{dashboard.url}api/v1/openapi.json")
    operations = [result.ok() for result in schema.exclude(path_regex="/events$").get_all_operations()]
    assert len(operations) > 10
    for operation in operations:
        check_operation(operation)
