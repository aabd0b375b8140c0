-- README.md is made from nbs/index.ipynb but lies one folder higher, so its relative links need `nbs/` in front.
function Link(link)
  if quarto.doc.is_format("gfm") and not link.target:match("^%a+:") and not link.target:match("^#") then
    link.target = "nbs/" .. link.target
    return link
  end
end
