import os
import sys

import torch

from matmill.bench._arguments import check_json, new_parser, use_device, write_json
from matmill.bench._compare import compare
from matmill.bench._overheads import report_overheads


def main(arguments: list[str] | None = None) -> int:
    parser = new_parser(
        "matmill.bench",
        "Times matmill's operators beside PyTorch's own, and beside Humming if it is installed.",
        "Other arguments choose the cases as for `matmill bench`: --suite, --shape, --format and so on.",
    )
    parser.add_argument("--overheads", action="store_true", help="also measure what the Python layer costs")
    options, selection = parser.parse_known_args(arguments)
    named = [word.partition("=")[2] or word for word in selection]
    check_json(parser, options.json, *named, os.environ.get("MATMILL_TUNING"))
    device = use_device(parser, options.device)

    torch.manual_seed(0)
    report = compare(selection, device)
    if options.overheads:
        report["overheads"] = report_overheads(report["results"], device)
    if options.json:
        write_json(options.json, report)
    return int(any(row["chosen"] and row["status"] != "ok" for row in report["results"]))


if __name__ == "__main__":
    sys.exit(main())
