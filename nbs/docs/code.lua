-- How code is shown on the site. site.css has the looks of the classes that are given here.
if not quarto.doc.is_format("html") then
  return {}
end

-- A solution is folded under its number, together with its output. So is the code that lays out a diagram.
function Div(cell)
  local code = cell.content[1]
  if not (cell.classes:includes("cell") and code and code.t == "CodeBlock") then
    return
  end
  local solution = code.text:match("^# (Solution %d+)")
  if solution then
    code.attributes["code-summary"] = solution
    cell.classes:insert("spoiler")
  elseif ("\n" .. code.text):match("\ndiagram%b()%s*$") then
    code.attributes["code-fold"] = "true"
    code.attributes["code-summary"] = "The diagram's code"
  end
  return cell
end

-- A browser would break a line between the hyphens of a flag.
function Code(code)
  if code.text:find("--", 1, true) and #code.text <= 32 then
    code.classes:insert("flag")
    return code
  end
end
