// Count, sum, mean, minimum and maximum of each column of a comma-separated file whose first row names them.
function rows(text) {
  const field = /"((?:[^"]|"")*)"(,|\r\n?|\n|$)|([^,\r\n]*)(,|\r\n?|\n|$)/y;
  const found = [[]];
  for (let end = ","; end; ) {
    const match = field.exec(text);
    found.at(-1).push(match[1] === undefined ? match[3] : match[1].replaceAll('""', '"'));
    end = match[2] ?? match[4];
    if (end && end !== ",") found.push([]);
  }
  return found.filter((row) => row.some((cell) => cell.trim()));
}

function describe(name, cells) {
  const filled = cells.filter((cell) => cell.trim());
  const numbers = filled.map(Number).filter(Number.isFinite);
  const column = { name, numbers: numbers.length, texts: filled.length - numbers.length };
  if (!numbers.length) return column;
  const sum = numbers.reduce((a, b) => a + b);
  const min = numbers.reduce((a, b) => Math.min(a, b));
  const max = numbers.reduce((a, b) => Math.max(a, b));
  return { ...column, sum, mean: sum / numbers.length, min, max };
}

function run(input) {
  const [names = [], ...records] = rows(input);
  if (names.length === 1 && /[;\t|]/.test(names[0])) throw new Error("The columns are not separated by commas.");
  const odd = records.findIndex((record) => record.length !== names.length);
  if (odd >= 0) {
    throw new Error(`Record ${odd + 1} has ${records[odd].length} fields, and the header has ${names.length}.`);
  }
  const columns = names.map((name, index) => describe(name, records.map((record) => record[index])));
  return { rows: records.length, columns };
}
