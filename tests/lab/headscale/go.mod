module tailpost/lab/headscale

go 1.27

require github.com/juanfont/headscale v0.29.2
