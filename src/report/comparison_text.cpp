// A comparison for the terminal, and for a pull request.
#include <array>
#include <cctype>

#include "core/text.hpp"
#include "report/comparison.hpp"

namespace matmill::report {
namespace {

using Cells = std::array<std::string, 8>;

Cells headings() { return {"verdict", "before us", "after us", "change", "noise", "format", "MxNxK/experts", "case"}; }

Cells cells_of(const Change& change) {
  const ResultRow& row = change.row;
  const auto time = [](std::optional<double> us) { return us ? text("{:.2f}", *us) : "-"; };
  const std::optional<double> growth = change.growth();
  return {std::string(name(change.verdict)),
          time(change.before_us),
          time(change.after_us),
          growth ? text("{:+.1f}%", 100 * *growth) : "-",
          growth ? text("{:.1f}%", 100 * change.noise_us / change.before_us.value_or(1)) : "-",
          row.format,
          shape_of(row),
          text("{}{}{}{}", row.suite, row.label.empty() ? "" : ", " + row.label,
               row.mode == "default" ? "" : ", " + row.mode, change.note.empty() ? "" : text(" ({})", change.note))};
}

/// Words from a file stay text.
std::string escaped(std::string_view words) {
  std::string safe;
  for (const unsigned char letter : words) {
    if (std::string_view("\\`*_[]<>|&~$@#:").find(static_cast<char>(letter)) != std::string_view::npos) safe += '\\';
    safe += std::iscntrl(letter) != 0 ? ' ' : static_cast<char>(letter);
  }
  return safe;
}

std::string markdown_row(const Cells& cells) {
  std::string line = "|";
  for (const std::string& cell : cells) line += text(" {} |", escaped(cell));
  return line + '\n';
}

}  // namespace

std::vector<std::string> to_lines(const Comparison& comparison) {
  const auto line = [](const Cells& c) {
    return text("{:<7} {:>10} {:>10} {:>8} {:>6}  {:<12} {:<22} {}", c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7]);
  };
  std::vector<std::string> lines = {comparison.summary(), "", line(headings())};
  for (const Change& change : comparison.changes) lines.push_back(line(cells_of(change)));
  return lines;
}

std::string to_markdown(const Comparison& comparison) {
  const std::string head = markdown_row(headings()) + "|---|--:|--:|--:|--:|---|---|---|\n";
  std::string changed;
  std::string same;
  for (const Change& change : comparison.changes) {
    (change.verdict == Verdict::same ? same : changed) += markdown_row(cells_of(change));
  }
  std::string page = text("{}{}\n", comparison.passes() ? "" : "**Failed.** ", comparison.summary());
  for (const std::string& warning : comparison.warnings) page += text("\n> Warning: {}\n", escaped(warning));
  if (!changed.empty()) page += text("\n{}{}", head, changed);
  if (!same.empty()) page += text("\n<details><summary>Within noise</summary>\n\n{}{}\n</details>\n", head, same);
  return page;
}

}  // namespace matmill::report
