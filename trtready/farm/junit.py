"""A summary as JUnit XML, which CI servers show as test results."""

import re
from xml.etree import ElementTree

from trtready.report.builds import Summary

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def junit_xml(summary: Summary) -> str:
    errors = sum(build.status == "error" for build in summary.builds)
    failures = sum(not build.passed for build in summary.builds) - errors
    counts = {"tests": str(len(summary.builds)), "failures": str(failures), "errors": str(errors)}
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", counts, name="trtready", time=f"{summary.seconds:.3f}")
    for build in summary.builds:
        case = ElementTree.SubElement(suite, "testcase", classname="trtready", name=build.name)
        case.set("time", f"{build.seconds:.3f}")
        if not build.passed:
            kind = "error" if build.status == "error" else "failure"
            ElementTree.SubElement(case, kind, type=build.status, message=build.message).text = build.folder
        elif build.gaps:
            ElementTree.SubElement(case, "system-out").text = "\n".join(build.gaps)
    ElementTree.indent(root)
    return _NOT_XML.sub("?", ElementTree.tostring(root, "unicode", xml_declaration=False)) + "\n"
