"""``gpuimpute doctor``."""

from __future__ import annotations

import json
from dataclasses import asdict

import typer

from gpuimpute.cli import options
from gpuimpute.cli.console import printable

CHECK_FAILED = 1


def doctor(device: options.Device = "auto", as_json: options.Json = False) -> None:
    """List what is installed, and check the GPU's answers against the CPU's."""
    from gpuimpute.cli.diagnosis import diagnose, installed_versions

    versions = installed_versions()
    if not as_json:
        print("Installed")
        for name, version in versions.items():
            print(f"  {name:<18}{version or 'not installed'}")
        print("Checks", flush=True)
    findings = []
    for finding in diagnose(device):
        findings.append(finding)
        if not as_json:
            detail = printable(" ".join(finding.detail.split()))
            print(f"  {finding.check:<18}{finding.status:<9}{detail}", flush=True)
    failed = [finding.check for finding in findings if finding.status == "failed"]
    if as_json:
        print(json.dumps({"installed": versions, "checks": list(map(asdict, findings))}, indent=2))
    else:
        print(f"Failed: {', '.join(failed)}." if failed else "No problem found.")
    if failed:
        raise typer.Exit(CHECK_FAILED)
