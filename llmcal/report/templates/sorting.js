// A click on a heading sorts the rows by that column, and a second click reverses them.
for (const table of document.querySelectorAll("table.sortable")) {
  const headings = [...table.tHead.rows[0].cells];
  headings.forEach((heading, column) => {
    heading.querySelector("button")?.addEventListener("click", () => {
      const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      headings.forEach((other) => other.removeAttribute("aria-sort"));
      heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      const isNumber = heading.classList.contains("number");
      const compare = (first, second) => {
        const [a, b] = [first.cells[column], second.cells[column]];
        if (!isNumber) return sign * a.textContent.localeCompare(b.textContent);
        if (!a.dataset.value || !b.dataset.value) return !a.dataset.value - !b.dataset.value; // gaps go last
        return sign * (a.dataset.value - b.dataset.value);
      };
      table.tBodies[0].append(...[...table.tBodies[0].rows].sort(compare));
    });
  });
}
