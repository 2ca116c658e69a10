import Lean

/-!
The gate: what a command's parsed syntax may hold. It keeps a candidate from running code of its own. Whether the
theorem is proved is for the audit alone to say, so whatever is harmless goes through.
-/
open Lean

namespace Vouch

/-- A stable code, and what it is about. -/
structure Refusal where
  code : String
  detail : String
  deriving ToJson, FromJson, Inhabited

namespace Gate

/-- By the last part of their kind's name. Those of the second half are Batteries' and Mathlib's. -/
def commands : Array String := #[
  "declaration", "mutual", "open", "namespace", "section", "end", "variable", "universe", "include", "omit", "export",
  "set_option", "in", "attribute", "deriving", "moduleDoc", "addDocString", "eoi", "classAbbrev", "genInjectiveTheorems",
  "notation", "mixfix", "syntax", "syntaxAbbrev", "syntaxCat", "macro", "macro_rules", "binderPredicate",
  "check", "check_failure", "print", "printSig", "printAxioms", "printEqns", "synth", "reduceCmd", "where", "version",
  "guardCmd", "guardExprCmd", "guardMsgsCmd", "checkSimp", "checkSimpFailure", "checkTactic", "checkTacticFailure",
  "grindPattern", "initGrindNorm", "commandSeal__", "commandUnseal__", "command__Unif_hint____Where_|_-⊢__",
  "recommended_spelling", "withWeakNamespace",
  "lemma", "alias", "aliasLR", "notation3", "scopedNS", "variable?", "recall", "commandSuppress_compilation",
  "command_Irreducible_def____", "initialize_simps_projections", "openPrivate"]

/-- Terms, tactics and modifiers that run code or reach outside. -/
def forbidden : Array String := #["unsafe", "runTac", "byElab", "includeStr", "meta"]

/-- Attributes that hand a definition to the elaborator or the compiler have one of these in their name. -/
def attributeWords : Array String := #[
  "elab", "macro", "parser", "delab", "unexpander", "formatter", "parenthesizer", "init", "extern", "export",
  "implemented", "csimp", "tactic", "simproc", "sevalproc", "proc", "positivity", "action", "widget", "rpc", "linter",
  "handler", "builtin", "precheck", "suggestion"]

/-- A definition of such a type can be run through a tactic's options, or as a default argument's tactic. -/
def metaNames : Array String := #["TacticM", "TermElabM", "MetaM", "CoreM", "CommandElabM", "RuleTac", "autoParam"]

def optionRoots : Array Name := #[`debug, `compiler, `interpreter, `bootstrap, `internal, `Elab, `sat, `maxMemory, `timeout]

def lastPart (name : Name) : String := match name.eraseMacroScopes with | .str _ s => s | _ => ""

partial def firstWord : Syntax → Option String
  | .atom _ word => word.trimAscii.toString
  | .ident _ _ name _ => lastPart name
  | .node _ _ args => args.findSome? firstWord
  | .missing => none

def checkOption (stx : Syntax) : Option Refusal :=
  let parts := stx[1].getId.components.dropWhile (· == `weak)
  if stx[1].isIdent && !parts.head?.any optionRoots.contains && !parts.contains `output then none
  else some ⟨"unsafe_option", s!"set_option {stx[1].getId}"⟩

def checkAttribute (stx : Syntax) : Option Refusal :=
  let name := (firstWord stx).getD ""
  let isHint := name.startsWith "elab_as_" || name.startsWith "elab_without_" || name == "macro_inline"
  if name == "$" || name == "norm_num" || (!isHint && (name.splitOn "_").any attributeWords.contains) then
    some ⟨"metaprogram", s!"the attribute {name}"⟩
  else none

def isQuotation (stx : Syntax) : Bool := stx.isQuot || stx.isOfKind ``Parser.Term.precheckedQuot

/-- A macro may only quote syntax, which the gate can read. One that computes it could build anything. -/
def checkMacro (stx : Syntax) : Option Refusal := do
  let results ← match stx.getKind with
    | ``Parser.Command.macroRhs => some #[stx[0]]
    | ``Parser.Command.«macro_rules» => some (stx.getArgs.back!.getArg 0 |>.getArgs.map (·.getArgs.back!))
    | ``Parser.Command.binderPredicate => some #[stx.getArgs.back!]
    | _ => none
  let computes (part : Syntax) := part.isAntiquot && !part.getAntiquotTerm.isIdent && !part.getAntiquotTerm.isAtom
  if results.all fun result => isQuotation result && (result.find? computes).isNone then none
  else some ⟨"metaprogram", "a macro that does more than quote syntax"⟩

/-- `imported` has the kinds of command that the imports define. Any other comes from a macro that has passed. -/
partial def check (imported : SyntaxNodeKind → Bool) (stx : Syntax) : Option Refusal :=
  match stx with
  | .ident _ _ name _ => if metaNames.contains (lastPart name) then some ⟨"metaprogram", toString name⟩ else none
  | .node _ kind args =>
    let last := lastPart kind
    let own : Option Refusal :=
      if kind == ``Parser.Command.exit then some ⟨"early_exit", "#exit"⟩
      else if kind == ``Parser.Command.import then some ⟨"changed_imports", "an import after the header"⟩
      else if imported kind && !commands.contains last then some ⟨"metaprogram", s!"the command {(firstWord stx).getD last}"⟩
      else if forbidden.contains last then some ⟨"metaprogram", (firstWord stx).getD last⟩
      else if last == "set_option" then checkOption stx
      else if kind == ``Parser.Term.attrInstance then checkAttribute stx[1]
      else checkMacro stx
    own <|> args.findSome? (check imported)
  | _ => none

end Gate
end Vouch
