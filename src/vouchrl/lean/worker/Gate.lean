import Job

/-!
The gate's first half: what a command's parsed syntax may hold. The gate keeps a candidate from running metaprograms.
Whether the theorem is proved is for the audit alone to say, so whatever is harmless goes through.
-/
open Lean

namespace Vouch.Gate

/-- By the last part of their kind's name. Those of the last four lines are Batteries', Aesop's and Mathlib's. -/
def commands : Array String := #[
  "declaration", "mutual", "open", "namespace", "section", "end", "variable", "universe", "include", "omit", "export",
  "set_option", "in", "attribute", "deriving", "moduleDoc", "addDocString", "eoi", "classAbbrev", "genInjectiveTheorems",
  "notation", "mixfix", "syntax", "syntaxAbbrev", "syntaxCat", "macro", "macro_rules", "binderPredicate",
  "check", "check_failure", "print", "printSig", "printAxioms", "printEqns", "synth", "reduceCmd", "where", "version",
  "guardCmd", "guardExprCmd", "guardMsgsCmd", "checkSimp", "checkSimpFailure", "checkTactic", "checkTacticFailure",
  "grindPattern", "initGrindNorm", "commandSeal__", "commandUnseal__", "recommended_spelling",
  "command__Unif_hint____Where_|_-⊢__", "command__Unif_hint____Where_|_-⊢_",
  "withWeakNamespace", "assertNotExists", "timeCmd", "noncomputableSection", "reduce", "classInductive",
  "lemma", "alias", "aliasLR", "notation3", "scopedNS", "variable?", "recall", "commandSuppress_compilation",
  "command_Irreducible_def____", "initialize_simps_projections", "openPrivate",
  "lemmaCmd", "proof_wanted", "printPrefix", "instancesCmd",
  "addRules", "eraseRules", "showRules"]

/-- Terms, tactics and modifiers that run code or reach outside. The last is Mathlib's `eval%`. -/
def forbidden : Array String := #["unsafe", "runTac", "byElab", "includeStr", "meta", "idbg", "eval_expr"]

/-- The parts of a Verso docstring that elaborate text which the gate has not parsed. -/
def docExtensions : Array Name := #[`Lean.Doc.Syntax.role, `Lean.Doc.Syntax.codeblock, `Lean.Doc.Syntax.directive,
  `Lean.Doc.Syntax.command, `Lean.Doc.Syntax.metadata_block]

/-- Attributes that hand a definition to the elaborator or the compiler have one of these in their name. -/
def attributeWords : Array String := #[
  "elab", "macro", "parser", "delab", "unexpander", "formatter", "parenthesizer", "init", "extern", "export",
  "implemented", "csimp", "tactic", "simproc", "sevalproc", "proc", "positivity", "action", "widget", "rpc", "linter",
  "handler", "builtin", "precheck", "suggestion"]

/-- Options of library tactics that take code. Only the fast worker can tell these by their types. -/
def codeOptions : Array String := #["discharger", "preprocessors", "oracle", "discharge", "suspend", "proc"]

/-- The options that may be set, by the first part of their name. Those of the last line are libraries'. -/
def options : Array String := #[
  "maxHeartbeats", "maxRecDepth", "maxSynthPendingDepth", "maxUniverseOffset", "maxCoeSize", "maxErrors", "synthInstance",
  "exponentiation", "autoImplicit", "relaxedAutoImplicit", "autoLift", "checkBinderAnnotations", "hygiene", "quotPrecheck",
  "smartUnfolding", "allowUnsafeReducibility", "backward", "tactic", "simp", "simprocs", "grind", "sym", "cbv", "mvcgen",
  "match", "inductive", "structure", "structureDiamondWarning", "deriving", "wf", "cleanup", "genSizeOf", "genSizeOfSpec",
  "genInjectivity", "genCtorIdx", "pp", "format", "trace", "maxTraceChildren", "profiler", "diagnostics", "linter", "warn",
  "warning", "warningAsError", "deprecated", "guard_msgs", "eval", "showInferredTerminationBy", "showTacticDiff",
  "printMessageEndPos",
  "lang", "aesop", "mathlib", "push_neg", "says", "simps", "variable?"]

partial def firstWord : Syntax → Option String
  | .atom _ word => some word
  | .ident _ _ name _ => some (lastPart name)
  | .node _ _ args => args.findSome? firstWord
  | .missing => none

def checkOption (stx : Syntax) : Option Refusal :=
  let parts := (stx[1].getId.eraseMacroScopes.components.map lastPart).dropWhile (· == "weak")
  let writes := parts.any fun part => part == "output" || part == "file" || part == "serve"
  if stx[1].isIdent && parts.head?.any options.contains && !writes then none
  else some ⟨"unsafe_option", s!"set_option {stx[1].getId}"⟩

def checkAttribute (stx : Syntax) : Option Refusal :=
  let name := (firstWord stx).getD ""
  let isHint := name.startsWith "elab_as_" || name.startsWith "elab_without_" || name == "macro_inline"
  if name == "$" || name == "norm_num" || (!isHint && (name.splitOn "_").any attributeWords.contains) then
    some ⟨"metaprogram", s!"the attribute {name}"⟩
  else none

def checkTacticOption (stx : Syntax) : Option Refusal :=
  let fields := stx[1] :: ((stx.find? fun part =>
    ["structInstLVal", "structInstFieldAbbrev"].contains (lastPart part.getKind) && codeOptions.contains (lastPart part[0].getId)).map (·[0])).toList
  (fields.find? fun field => codeOptions.contains (lastPart field.getId)).map fun field =>
    ⟨"metaprogram", s!"the option {field.getId}"⟩

def isQuotation (stx : Syntax) : Bool := stx.isQuot || stx.isOfKind ``Parser.Term.precheckedQuot

def lastArg (stx : Syntax) : Syntax := stx[stx.getNumArgs - 1]

/-- A macro may only quote syntax, which the gate can read. One that computes it could build anything. -/
def checkMacro (stx : Syntax) : Option Refusal := do
  let results ← match stx.getKind with
    | ``Parser.Command.macroRhs => some #[stx[0]]
    | ``Parser.Command.«macro_rules» => some ((lastArg stx)[0].getArgs.map lastArg)
    | ``Parser.Command.binderPredicate => some #[lastArg stx]
    | _ => none
  let computes (part : Syntax) := part.isAntiquot && !part.getAntiquotTerm.isIdent && !part.getAntiquotTerm.isAtom
  if results.all fun result => isQuotation result && (result.find? computes).isNone then none
  else some ⟨"metaprogram", "a macro that does more than quote syntax"⟩

/-- `imported` has the kinds of command that the imports define. Any other comes from a macro that has passed. -/
partial def check (imported : SyntaxNodeKind → Bool) (stx : Syntax) : Option Refusal :=
  match stx with
  -- Through this name, any definition of type `Syntax` can be run as a default argument's tactic.
  | .ident _ _ name _ => if lastPart name == "autoParam" then some ⟨"metaprogram", toString name⟩ else none
  | .node _ kind args =>
    let last := lastPart kind
    let own : Option Refusal :=
      if kind == ``Parser.Command.exit then some ⟨"early_exit", "#exit"⟩
      else if kind == ``Parser.Command.import then some ⟨"changed_imports", "an import after the header"⟩
      else if imported kind && !commands.contains last then some ⟨"metaprogram", s!"the command {(firstWord stx).getD last}"⟩
      else if forbidden.contains last then some ⟨"metaprogram", (firstWord stx).getD last⟩
      else if docExtensions.contains kind then some ⟨"metaprogram", "code in a docstring"⟩
      else if last == "valConfigItem" || last == "config" then checkTacticOption stx
      else if last == "set_option" then checkOption stx
      else if kind == ``Parser.Term.attrInstance then checkAttribute stx[1]
      else checkMacro stx
    own <|> args.findSome? (check imported)
  | _ => none

end Vouch.Gate
